//! Between a kernel's parameters and an op's arguments.

use bittile_runtime::expansion::{Role, Source};
use bittile_runtime::lang::{MatrixSpec, WeightsSpec};

/// What an argument decides of a variant. A scalar is here too, but decides nothing.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Spec {
    Absent,
    Matrix(MatrixSpec),
    Weights(WeightsSpec),
    Bool(bool),
    Integer(i64),
    /// The bits of an f64.
    Float(u64),
    Text(String),
}

#[diagnostic::on_unimplemented(
    message = "a torch op cannot take a `{Self}`",
    note = "it takes matrices, weights, scalars, and values of bool, i32, u32, usize, f32, String or an Option of one",
    note = "in place of `Activations`, take the values and the scales as matrices, and join them with `Scaled::new`"
)]
pub trait Parameter: Sized {
    /// In torch's schemas.
    fn type_name() -> String;
    fn of(spec: &Spec) -> Option<Self>;
}

macro_rules! parameters {
    ($($ty:ty: $name:literal, $variant:ident($own:ident) => $value:expr;)*) => {$(
        impl Parameter for $ty {
            fn type_name() -> String {
                $name.into()
            }

            fn of(spec: &Spec) -> Option<Self> {
                if let Spec::$variant($own) = spec { $value } else { None }
            }
        }
    )*};
}

parameters! {
    MatrixSpec: "Tensor", Matrix(spec) => Some(*spec);
    WeightsSpec: "Weights", Weights(spec) => Some(*spec);
    bool: "bool", Bool(truth) => Some(*truth);
    i32: "int", Integer(number) => (*number).try_into().ok();
    u32: "int", Integer(number) => (*number).try_into().ok();
    usize: "int", Integer(number) => (*number).try_into().ok();
    f32: "float", Float(bits) => Some(f64::from_bits(*bits) as f32);
    String: "str", Text(text) => Some(text.clone());
}

impl<T: Parameter> Parameter for Option<T> {
    fn type_name() -> String {
        T::type_name() + "?"
    }

    fn of(spec: &Spec) -> Option<Self> {
        if *spec == Spec::Absent { Some(None) } else { T::of(spec).map(Some) }
    }
}

/// Hands `specs` to a kernel, and notes what that asks for.
#[derive(Default)]
pub struct Given {
    pub specs: Vec<Spec>,
    pub asked: Vec<(&'static str, String, Role)>,
    /// The first parameter that its spec did not fit.
    pub misfit: Option<&'static str>,
}

impl<T: Parameter> Source<T> for Given {
    fn take(&mut self, name: &'static str, role: Role) -> Option<T> {
        let taken = self.specs.get(self.asked.len()).and_then(T::of);
        self.asked.push((name, T::type_name(), role));
        self.misfit = self.misfit.or(taken.is_none().then_some(name));
        taken
    }
}
