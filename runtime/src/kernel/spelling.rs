//! Spells a trace-time value for the keys of bundles and tuning results.
//!
//! A build with no compiler picks its kernel by this text alone, so values that differ must be spelled differently.
//! JSON would not do: it has one `null` for both infinities, every NaN, `None` and `Some(None)`. The text is part of
//! the bundle format.
//!
//! A user's type is spelled as it serialises. bittile's own are [`Spelled`] by hand, in the same notation, so that they
//! can gain fields and lose names.

use serde::ser::{self, Serialize};
use serde_json::Error;

type Written = Result<(), Error>;

/// A value whose text in keys is written by hand.
pub trait Spelled {
    /// The text, which ends in a comma.
    fn spelled(&self) -> String;
}

/// A struct, whose `name` is empty, or a variant with fields.
pub fn spell_fields(name: &str, fields: &[(&str, &dyn Spelled)]) -> String {
    let fields: String = fields.iter().map(|(field, value)| format!("{field}:{}", value.spelled())).collect();
    format!("{name}({fields}),")
}

pub(crate) fn spell_name(name: impl std::fmt::Display) -> String {
    format!("{name},")
}

pub(crate) fn spell_wrapped(name: &str, value: &impl Spelled) -> String {
    format!("{name}({}),", value.spelled())
}

macro_rules! primitives {
    ($($type:ty),*) => {$(
        impl Spelled for $type {
            fn spelled(&self) -> String {
                spell(self).expect("numbers serialise")
            }
        }
    )*};
}

primitives!(bool, i32, u32, usize, f32);

impl<T: Spelled> Spelled for Option<T> {
    fn spelled(&self) -> String {
        self.as_ref().map_or_else(|| spell_name("None"), |value| spell_wrapped("Some", value))
    }
}

impl<A: Spelled, B: Spelled> Spelled for (A, B) {
    fn spelled(&self) -> String {
        format!("({}{}),", self.0.spelled(), self.1.spelled())
    }
}

impl<T: Spelled> Spelled for Vec<T> {
    fn spelled(&self) -> String {
        spell_list(self)
    }
}

impl<T: Spelled, const N: usize> Spelled for [T; N] {
    fn spelled(&self) -> String {
        spell_list(self)
    }
}

fn spell_list(items: &[impl Spelled]) -> String {
    format!("({}),", items.iter().map(Spelled::spelled).collect::<String>())
}

/// Gives any trace-time value a `text` method: its own where the value is [`Spelled`], and else [`SpellBySerde`]'s.
pub struct Spelling<'a, T>(pub &'a T);

impl<T: Spelled> Spelling<'_, T> {
    /// The value's text.
    pub fn text(self) -> Result<String, String> {
        Ok(self.0.spelled())
    }
}

/// The `text` of a value that is not [`Spelled`].
pub trait SpellBySerde<T> {
    /// The value's text, or why it has none.
    fn text(self) -> Result<String, String>
    where
        T: Serialize;
}

impl<T> SpellBySerde<T> for Spelling<'_, T> {
    fn text(self) -> Result<String, String>
    where
        T: Serialize,
    {
        spell(self.0).map_err(|error| error.to_string())
    }
}

/// Everything that `value` serialises, with floats as their bits.
pub(crate) fn spell(value: &impl Serialize) -> Result<String, Error> {
    let mut speller = Speller(String::new());
    value.serialize(&mut speller)?;
    Ok(speller.0)
}

/// Each item ends in a comma, and strings carry their length, so no two run into each other.
struct Speller(String);

impl Speller {
    fn item(&mut self, text: impl std::fmt::Display) -> Written {
        self.0 += &format!("{text},");
        Ok(())
    }

    fn open(&mut self, name: &str) -> Result<&mut Self, Error> {
        self.0.extend([name, "("]);
        Ok(self)
    }

    fn wrap(&mut self, name: &str, value: &(impl Serialize + ?Sized)) -> Written {
        value.serialize(self.open(name)?)?;
        self.item(')')
    }
}

macro_rules! items {
    ($($method:ident($($name:tt: $type:ty),*) => $text:expr;)*) => {$(
        fn $method(self, $($name: $type),*) -> Written {
            self.item($text)
        }
    )*};
}

macro_rules! openings {
    ($($method:ident($($name:tt: $type:ty),*) -> $compound:ident => $text:expr;)*) => {$(
        type $compound = Self;

        fn $method(self, $($name: $type),*) -> Result<Self, Error> {
            self.open($text)
        }
    )*};
}

impl ser::Serializer for &mut Speller {
    type Ok = ();
    type Error = Error;

    items! {
        serialize_bool(value: bool) => value;
        serialize_i8(value: i8) => value;
        serialize_i16(value: i16) => value;
        serialize_i32(value: i32) => value;
        serialize_i64(value: i64) => value;
        serialize_i128(value: i128) => value;
        serialize_u8(value: u8) => value;
        serialize_u16(value: u16) => value;
        serialize_u32(value: u32) => value;
        serialize_u64(value: u64) => value;
        serialize_u128(value: u128) => value;
        serialize_f32(value: f32) => format_args!("f{:08x}", value.to_bits());
        serialize_f64(value: f64) => format_args!("f{:016x}", value.to_bits());
        serialize_char(value: char) => format_args!("'{value}");
        serialize_str(value: &str) => format_args!("{}'{value}", value.len());
        serialize_bytes(value: &[u8]) => format_args!("{value:?}");
        serialize_none() => "None";
        serialize_unit() => "()";
        serialize_unit_struct(_: &'static str) => "()";
        serialize_unit_variant(_: &'static str, _: u32, variant: &'static str) => variant;
    }

    openings! {
        serialize_seq(_: Option<usize>) -> SerializeSeq => "";
        serialize_tuple(_: usize) -> SerializeTuple => "";
        serialize_map(_: Option<usize>) -> SerializeMap => "";
        serialize_struct(_: &'static str, _: usize) -> SerializeStruct => "";
        serialize_tuple_struct(_: &'static str, _: usize) -> SerializeTupleStruct => "";
        serialize_tuple_variant(_: &'static str, _: u32, name: &'static str, _: usize) -> SerializeTupleVariant => name;
        serialize_struct_variant(_: &'static str, _: u32, name: &'static str, _: usize) -> SerializeStructVariant => name;
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Written {
        self.wrap("Some", value)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &'static str, value: &T) -> Written {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        value: &T,
    ) -> Written {
        self.wrap(variant, value)
    }
}

macro_rules! compounds {
    ($($compound:ident { $($method:ident($($field:ident)?)),* })*) => {$(
        impl ser::$compound for &mut Speller {
            type Ok = ();
            type Error = Error;

            $(fn $method<T: Serialize + ?Sized>(&mut self, $($field: &'static str,)? value: &T) -> Written {
                $(self.0.extend([$field, ":"]);)?
                value.serialize(&mut **self)
            })*

            fn end(self) -> Written {
                self.item(')')
            }
        }
    )*};
}

compounds! {
    SerializeSeq { serialize_element() }
    SerializeTuple { serialize_element() }
    SerializeTupleStruct { serialize_field() }
    SerializeTupleVariant { serialize_field() }
    SerializeMap { serialize_key(), serialize_value() }
    SerializeStruct { serialize_field(field) }
    SerializeStructVariant { serialize_field(field) }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    #[derive(serde::Serialize)]
    enum Value {
        Unit,
        New(Option<f32>),
        Tuple(char, f64),
        Fields { on: bool, map: BTreeMap<(i8, ()), &'static str> },
    }

    /// Bundles that are already out there hold this text.
    #[test]
    fn the_spelling_is_fixed() {
        let fields = Value::Fields { on: true, map: [((-1, ()), "a,b")].into() };
        assert_eq!(
            super::spell(&[Value::Unit, Value::New(Some(f32::INFINITY)), Value::Tuple('x', -0.0), fields]).unwrap(),
            "(Unit,New(Some(f7f800000,),),Tuple('x,f8000000000000000,),Fields(on:true,map:((-1,(),),3'a,b,),),),"
        );
    }
}
