//! What each parameter of a kernel is, told from the name of its type, and what stands for it on the host.

use proc_macro2::TokenStream;
use quote::quote;
use syn::{Error, FnArg, GenericArgument, GenericParam, Ident, ItemFn, Pat, PathArguments, Result, Type};

#[derive(Clone, Copy, PartialEq)]
pub enum Memory {
    Matrix,
    Weights,
    Activations,
}

pub enum Kind {
    Memory {
        memory: Memory,
        writable: bool,
        optional: bool,
        element: Option<Ident>,
    },
    /// Holds `i32` or `f32`.
    Scalar(Ident),
    Counters,
    /// `Option<Counters>`, for which the host says whether they are there.
    OptionalCounters,
    Tiling,
    /// An `i32` that `tune(..)` names, which comes with the tiling.
    Tuned,
    /// Any other type: a Rust value that the kernel is specialised on.
    Value,
}

pub struct Parameter {
    pub name: Ident,
    pub ty: Type,
    pub kind: Kind,
}

/// A type parameter, and the element types that its bound admits, as pairs of a `DType` and a Rust type.
pub struct Generic {
    pub name: Ident,
    pub choices: Vec<(TokenStream, TokenStream)>,
}

pub struct Signature {
    pub parameters: Vec<Parameter>,
    pub generics: Vec<Generic>,
}

impl Signature {
    pub fn of(function: &ItemFn) -> Result<Self> {
        let signature = &function.sig;
        if let syn::ReturnType::Type(_, ty) = &signature.output {
            return Err(Error::new_spanned(ty, "a kernel returns nothing: store its results in a `MatrixMut`"));
        }
        let parameters: Vec<_> = signature.inputs.iter().map(Parameter::of).collect::<Result<_>>()?;
        let generics = signature.generics.params.iter().map(|generic| Generic::of(generic, &parameters));
        Ok(Self { generics: generics.collect::<Result<_>>()?, parameters })
    }
}

/// The last name of a type's path, and its first type argument.
fn head(ty: &Type) -> Option<(&Ident, Option<&Type>)> {
    let last = match ty {
        Type::Group(group) => return head(&group.elem),
        Type::Path(path) => path.path.segments.last()?,
        _ => return None,
    };
    let PathArguments::AngleBracketed(arguments) = &last.arguments else { return Some((&last.ident, None)) };
    let Some(GenericArgument::Type(argument)) = arguments.args.first() else { return None };
    Some((&last.ident, Some(argument)))
}

impl Kind {
    fn of(ty: &Type) -> Result<Self> {
        if matches!(ty, Type::Reference(_) | Type::ImplTrait(_)) {
            return Err(Error::new_spanned(ty, "a kernel takes each parameter by value, with its type written out"));
        }
        let Some((name, argument)) = head(ty) else { return Ok(Self::Value) };
        let element = argument.and_then(head).map(|(element, _)| element.clone());
        let memory = |memory, writable| Self::Memory { memory, writable, optional: false, element: element.clone() };
        Ok(match (name.to_string().as_str(), argument) {
            ("Matrix", _) => memory(Memory::Matrix, false),
            ("MatrixMut", _) => memory(Memory::Matrix, true),
            ("Weights", _) => memory(Memory::Weights, false),
            ("Activations", _) => memory(Memory::Activations, false),
            ("ActivationsMut", _) => memory(Memory::Activations, true),
            ("Counters", _) => Self::Counters,
            ("Tiling", _) => Self::Tiling,
            ("Scalar" | "Tile", _) => match element {
                Some(element) if element == "i32" || element == "f32" => Self::Scalar(element),
                _ => return Err(Error::new_spanned(ty, "a scalar parameter is `Scalar<i32>` or `Scalar<f32>`")),
            },
            ("Option", Some(inner)) => match Self::of(inner)? {
                Self::Memory { memory, writable, optional: false, element } => {
                    Self::Memory { memory, writable, optional: true, element }
                }
                Self::Counters => Self::OptionalCounters,
                Self::Value => Self::Value,
                _ => {
                    return Err(Error::new_spanned(
                        ty,
                        "only matrices, weights, activations and counters can be optional",
                    ));
                }
            },
            _ => Self::Value,
        })
    }
}

impl Parameter {
    fn of(input: &FnArg) -> Result<Self> {
        let FnArg::Typed(input) = input else { return Err(Error::new_spanned(input, "a kernel is a free function")) };
        let Pat::Ident(binding) = &*input.pat else {
            return Err(Error::new_spanned(&input.pat, "a kernel's parameter needs a plain name, for its launcher"));
        };
        Ok(Self { name: binding.ident.clone(), ty: (*input.ty).clone(), kind: Kind::of(&input.ty)? })
    }

    /// Whether this is a matrix of `generic`.
    pub fn holds(&self, generic: &Ident) -> bool {
        matches!(&self.kind, Kind::Memory { element: Some(element), .. } if element == generic)
    }

    pub fn is_optional(&self) -> bool {
        matches!(self.kind, Kind::Memory { optional: true, .. })
    }

    /// What `trace` and `build` take for it.
    pub fn spec_type(&self) -> Option<TokenStream> {
        let ty = &self.ty;
        Some(self.optional(match self.kind {
            Kind::Memory { memory: Memory::Matrix, .. } => quote!(::bittile::lang::MatrixSpec),
            Kind::Memory { memory: Memory::Weights, .. } => quote!(::bittile::lang::WeightsSpec),
            Kind::Memory { memory: Memory::Activations, .. } => quote!(::bittile::lang::ActivationsSpec),
            Kind::Value => quote!(#ty),
            Kind::OptionalCounters => quote!(bool),
            Kind::Scalar(_) | Kind::Counters | Kind::Tiling | Kind::Tuned => return None,
        }))
    }

    /// What `prepare` takes for it.
    pub fn prepare_type(&self) -> Option<TokenStream> {
        if matches!(self.kind, Kind::Value | Kind::OptionalCounters) { self.spec_type() } else { self.host_type(false) }
    }

    /// What `launch` takes for it.
    pub fn launch_type(&self) -> Option<TokenStream> {
        self.host_type(matches!(self.kind, Kind::Memory { writable: true, .. }))
    }

    fn host_type(&self, writable: bool) -> Option<TokenStream> {
        let borrow = if writable { quote!(&mut) } else { quote!(&) };
        Some(self.optional(match &self.kind {
            Kind::Memory { memory: Memory::Matrix, .. } => quote!(#borrow ::bittile::Tensor),
            Kind::Memory { memory: Memory::Weights, .. } => quote!(#borrow ::bittile::DeviceWeights),
            Kind::Memory { memory: Memory::Activations, .. } => quote!(#borrow ::bittile::QuantizedTensor),
            Kind::Scalar(number) => quote!(#number),
            Kind::Counters | Kind::OptionalCounters | Kind::Tiling | Kind::Tuned | Kind::Value => return None,
        }))
    }

    fn optional(&self, ty: TokenStream) -> TokenStream {
        if self.is_optional() { quote!(::core::option::Option<#ty>) } else { ty }
    }
}

impl Generic {
    fn of(generic: &GenericParam, parameters: &[Parameter]) -> Result<Self> {
        let GenericParam::Type(generic) = generic else {
            let message = "a kernel is generic only over element types: pass anything else as a plain parameter";
            return Err(Error::new_spanned(generic, message));
        };
        let name = generic.ident.clone();
        let bounded = |wanted: &str| {
            generic.bounds.iter().any(|bound| {
                matches!(bound, syn::TypeParamBound::Trait(bound)
                    if bound.path.segments.last().is_some_and(|last| last.ident == wanted))
            })
        };
        let bounds = [("Float", 3), ("Number", 4), ("Known", 6), ("Element", 6)];
        let Some((_, count)) = bounds.into_iter().find(|(bound, _)| bounded(bound)) else {
            return Err(Error::new_spanned(
                generic,
                format!("write `{name}: Float`, `{name}: Number` or `{name}: Known`"),
            ));
        };
        if !parameters.iter().any(|parameter| parameter.holds(&name)) {
            return Err(Error::new_spanned(generic, format!("no matrix holds `{name}`, so no argument can decide it")));
        }
        let elements = [
            (quote!(F32), quote!(f32)),
            (quote!(F16), quote!(::bittile::lang::f16)),
            (quote!(Bf16), quote!(::bittile::lang::bf16)),
            (quote!(I32), quote!(i32)),
            (quote!(I8), quote!(i8)),
            (quote!(U8), quote!(u8)),
        ];
        Ok(Self { name, choices: elements.into_iter().take(count).collect() })
    }
}
