//! Writes a kernel's module. Its functions only give names and types to the runtime's `Family` and `Variant`.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{Error, Ident, ItemFn, Result};

use crate::attribute::{Options, is_field};
use crate::signature::{Generic, Kind, Memory, Parameter, Signature};

pub fn generate(function: &ItemFn, options: &Options, signature: &Signature) -> Result<TokenStream> {
    let takes_weights = |p: &Parameter| matches!(p.kind, Kind::Memory { memory: Memory::Weights, .. });
    if (options.bits.is_some() || options.scales.is_some()) && !signature.parameters.iter().any(takes_weights) {
        return Err(Error::new(
            Span::call_site(),
            "`bits` and `scales` restrict `Weights`, and this kernel takes none",
        ));
    }
    let kernel = Kernel { function, options, signature };
    let (module, tracing) = (kernel.module(), kernel.tracing());
    Ok(quote!(#module #tracing))
}

/// A name that cannot clash with a parameter's.
fn own(name: &str) -> Ident {
    Ident::new(name, Span::mixed_site())
}

struct Kernel<'a> {
    function: &'a ItemFn,
    options: &'a Options,
    signature: &'a Signature,
}

impl Kernel<'_> {
    /// The names of the parameters for which `ty` gives a type, and their declarations.
    fn inputs(&self, ty: fn(&Parameter) -> Option<TokenStream>) -> (Vec<&Ident>, TokenStream) {
        let present = self.signature.parameters.iter().filter_map(|parameter| Some((&parameter.name, ty(parameter)?)));
        let (names, types): (Vec<_>, Vec<_>) = present.unzip();
        let declarations = quote!(#(#names: #types),*);
        (names, declarations)
    }

    fn module(&self) -> TokenStream {
        let (name, visibility) = (&self.function.sig.ident, &self.function.vis);
        let doc = format!("Compiles, tunes and launches the kernel `{}`.", name.unraw());
        let (by_specs, by_arguments, launch) = (self.by_specs(), self.by_arguments(), self.launch());
        let by_source = self.by_source();
        quote! {
            #[doc = #doc]
            #[allow(dead_code, unused_imports, unused_variables, clippy::too_many_arguments)]
            #visibility mod #name {
                use super::*;

                /// One variant of the kernel, loaded on a device.
                #[derive(Clone, Debug)]
                pub struct Kernel(::bittile::Variant);

                impl ::core::ops::Deref for Kernel {
                    type Target = ::bittile::Variant;

                    fn deref(&self) -> &::bittile::Variant {
                        &self.0
                    }
                }

                #by_specs #by_arguments #by_source #launch
            }
        }
    }

    fn by_specs(&self) -> TokenStream {
        let (names, specs) = self.inputs(Parameter::spec_type);
        let [device, target, tiling] = ["device", "target", "tiling"].map(own);
        quote! {
            /// Every variant of the kernel for these arguments, none of them compiled yet.
            pub fn family(#specs) -> ::bittile::Family {
                Kernel::family(#(#names),*)
            }

            /// The tile IR of one variant. It needs no device.
            pub fn trace(
                #target: ::bittile::Target, #tiling: ::bittile::Tiling, #specs
            ) -> ::bittile::Result<::bittile::Traced> {
                Kernel::family(#(#names),*).trace(#target, #tiling)
            }

            /// Compiles one variant, or loads it from the cache. It needs no tensors.
            pub fn build(#device: &::bittile::Device, #tiling: ::bittile::Tiling, #specs) -> ::bittile::Result<Kernel> {
                Kernel::family(#(#names),*).build(#device, #tiling).map(Kernel)
            }
        }
    }

    fn by_arguments(&self) -> TokenStream {
        let (_, inputs) = self.inputs(Parameter::prepare_type);
        let [device, tiling] = ["device", "tiling"].map(own);
        let specs = self.signature.parameters.iter().filter_map(|parameter| {
            let name = &parameter.name;
            match parameter.kind {
                Kind::Memory { .. } => Some(quote!(::bittile::expansion::Specialize::specialize(#name)?)),
                Kind::Value | Kind::OptionalCounters => Some(quote!(#name)),
                _ => None,
            }
        });
        let (family, arguments) = (quote!(Kernel::family(#(#specs),*)), self.arguments());
        quote! {
            /// The variant for arguments like these: the tuned one if there is one, and else the cost model's pick.
            pub fn prepare(#device: &::bittile::Device, #inputs) -> ::bittile::Result<Kernel> {
                #family.prepare(#device, #arguments).map(Kernel)
            }

            /// A call with these arguments, for the tuner. It reads the inputs, and never writes to the outputs.
            pub fn tuning(#device: &::bittile::Device, #inputs) -> ::bittile::Result<::bittile::tune::KernelTuning> {
                #family.tuning(#device, #arguments)
            }

            /// The variant with this tiling, for arguments like these.
            pub fn prepare_with(
                #device: &::bittile::Device, #tiling: ::bittile::Tiling, #inputs
            ) -> ::bittile::Result<Kernel> {
                #family.build(#device, #tiling).map(Kernel)
            }
        }
    }

    /// It asks for every parameter, even after one is missing, so that a source can also just list them.
    fn by_source(&self) -> TokenStream {
        let (source, (with_specs, _)) = (own("source"), self.inputs(Parameter::spec_type));
        let (mut types, mut takes) = (Vec::new(), Vec::new());
        for parameter in &self.signature.parameters {
            let (ty, role) = match (&parameter.kind, parameter.spec_type()) {
                (Kind::Memory { writable, element, .. }, Some(ty)) => {
                    let holds_i64 = element.as_ref().is_some_and(|element| element == "i64");
                    (ty, quote!(Memory { writable: #writable, holds_i64: #holds_i64 }))
                }
                (Kind::Scalar(number), _) => (quote!(#number), quote!(Scalar)),
                (_, Some(ty)) => (ty, quote!(Value)),
                (_, None) => continue,
            };
            let (name, text) = (&parameter.name, parameter.name.unraw().to_string());
            takes.push(quote! {
                let #name = ::bittile::expansion::Source::<#ty>::take(#source, #text, ::bittile::expansion::Role::#role);
            });
            if !types.iter().any(|known: &TokenStream| known.to_string() == ty.to_string()) {
                types.push(ty);
            }
        }
        quote! {
            #[doc(hidden)]
            pub fn family_from(
                #source: &mut (impl ::core::marker::Sized #(+ ::bittile::expansion::Source<#types>)*)
            ) -> ::core::option::Option<::bittile::Family> {
                #(#takes)*
                ::core::option::Option::Some(Kernel::family(#(#with_specs?),*))
            }
        }
    }

    fn launch(&self) -> TokenStream {
        let ((_, inputs), arguments, stream) = (self.inputs(Parameter::launch_type), self.arguments(), own("stream"));
        quote! {
            impl Kernel {
                /// Checks the arguments and queues the kernel. On a GPU it does not allocate, compile or wait.
                pub fn launch(&self, #stream: &::bittile::Stream, #inputs) -> ::bittile::Result<()> {
                    self.0.launch(#stream, #arguments)
                }
            }
        }
    }

    fn arguments(&self) -> TokenStream {
        let (names, _) = self.inputs(Parameter::launch_type);
        quote!(&[#(::bittile::Argument::from(#names)),*])
    }

    /// This part stands beside the function, where the names in the attribute and the signature are in scope.
    fn tracing(&self) -> TokenStream {
        let (name, tiling) = (&self.function.sig.ident, own("tiling"));
        let (text, (names, specs)) = (name.unraw().to_string(), self.inputs(Parameter::spec_type));
        let slots = self.signature.parameters.iter().filter_map(slot);
        let axes = self.options.tune.iter().map(|(axis, values)| {
            let text = axis.unraw().to_string();
            let set =
                if is_field(axis) { quote!(t.#axis = value) } else { quote!(*t = t.with_parameter(#text, value)) };
            quote!(.vary(&#values, |t, value| #set))
        });
        let dispatch = self.dispatch(&[], &quote!(#tiling, #(::core::clone::Clone::clone(&#names)),*));
        let (generics, _, bounds) = self.function.sig.generics.split_for_impl();
        let body = self.body(&tiling);
        let id = self.options.id.as_ref().map_or(quote!(None), |id| quote!(Some(#id)));
        quote! {
            #[allow(dead_code, unused_variables, clippy::too_many_arguments, clippy::used_underscore_binding)]
            impl #name::Kernel {
                fn family(#specs) -> ::bittile::Family {
                    #[allow(unused_imports)]
                    use ::bittile::expansion::SpellBySerde as _;
                    ::bittile::expansion::family(
                        ::bittile::expansion::Identity {
                            given_id: ::core::option::Option::#id,
                            path: ::core::concat!(::core::module_path!(), "::", #text),
                            name: #text,
                            site: ::core::concat!(::core::file!(), ":", ::core::line!()),
                            rust_type: ::core::any::TypeId::of::<Self>(),
                        },
                        ::std::vec![#(#slots),*],
                        ::bittile::expansion::Space::default() #(#axes)*,
                        move |#tiling| #dispatch,
                    )
                }

                fn run #generics(#tiling: ::bittile::Tiling, #specs) #bounds {
                    #body
                }
            }
        }
    }

    /// Matches on the element type of each generic in turn, after those that are `chosen`.
    fn dispatch(&self, chosen: &[&TokenStream], arguments: &TokenStream) -> TokenStream {
        let Some(Generic { name, choices }) = self.signature.generics.get(chosen.len()) else {
            return quote!(Self::run::<#(#chosen),*>(#arguments));
        };
        let holders = self.signature.parameters.iter().filter(|parameter| parameter.holds(name)).map(|parameter| {
            let (holder, text) = (&parameter.name, parameter.name.unraw().to_string());
            quote!((#text, ::core::convert::Into::into(#holder)))
        });
        let dtypes: Vec<_> = choices.iter().map(|(dtype, _)| quote!(::bittile::DType::#dtype)).collect();
        let calls = choices.iter().map(|(_, element)| self.dispatch(&[chosen, &[element]].concat(), arguments));
        let element = quote_spanned!(name.span()=> ::bittile::expansion::element(&[#(#holders),*], &[#(#dtypes),*]));
        quote!(match #element { #(::core::option::Option::Some(#dtypes) => #calls,)* _ => {} })
    }

    /// Declares the parameters in the order of their words, sets the grid, and calls the function.
    fn body(&self, tiling: &Ident) -> TokenStream {
        let parameters = &self.signature.parameters;
        let declarations = parameters.iter().map(|parameter| self.declare(parameter, tiling));
        let t = parameters.iter().all(|parameter| parameter.name != "t").then(|| {
            let t = format_ident!("t");
            quote!(let #t = #tiling;)
        });
        let axes = self.options.grid.iter();
        let axes = axes.map(|axis| quote_spanned!(axis.span()=> ::bittile::lang::IntoTile::<i32>::into_tile(#axis)));
        let grid =
            if self.options.grid_is_call { self.options.grid[0].to_token_stream() } else { quote!([#(#axes),*]) };
        let (name, generics) = (&self.function.sig.ident, self.signature.generics.iter().map(|generic| &generic.name));
        let names = parameters.iter().map(|parameter| &parameter.name);
        quote! {
            #(#declarations)* #t
            ::bittile::expansion::set_grid(&#grid);
            #name::<#(#generics),*>(#(#names),*);
        }
    }

    fn declare(&self, Parameter { name, ty, kind }: &Parameter, tiling: &Ident) -> TokenStream {
        let (text, span) = (name.unraw().to_string(), name.span());
        let spec = match kind {
            Kind::Value => return quote!(),
            Kind::Tiling => return quote!(let #name = #tiling;),
            Kind::Tuned => {
                let values = self.options.tune.iter().filter(|(axis, _)| axis == name).map(|(_, values)| values);
                return quote!(let #name = ::bittile::expansion::Space::value_of(#tiling, #text, #(&#values)*););
            }
            Kind::Scalar(_) | Kind::Counters => quote!(&()),
            Kind::OptionalCounters => quote!(&#name.then_some(())),
            Kind::Memory { .. } => quote!(&#name),
        };
        let mut checks = TokenStream::new();
        if let Kind::Memory { memory: Memory::Weights, .. } = kind {
            if let Some(bits) = &self.options.bits {
                checks.extend(quote_spanned!(span=> ::bittile::expansion::restrict_bits(#text, #name, #bits);));
            }
            if let Some(scales) = &self.options.scales {
                checks.extend(
                    quote_spanned!(span=> ::bittile::expansion::restrict_scales(#text, #name, &[#(#scales),*]);),
                );
            }
        }
        quote_spanned!(span=> #checks let #name = <#ty as ::bittile::lang::Param>::declare(#text, #spec);)
    }
}

/// The runtime's description of a parameter.
fn slot(Parameter { name, kind, .. }: &Parameter) -> Option<TokenStream> {
    let text = name.unraw().to_string();
    Some(match kind {
        Kind::Memory { writable, .. } => quote!(::bittile::expansion::Slot::memory(#text, #name, #writable)),
        Kind::Scalar(number) if number == "i32" => quote!(::bittile::expansion::Slot::integer(#text)),
        Kind::Scalar(_) => quote!(::bittile::expansion::Slot::float(#text)),
        Kind::Counters => quote!(::bittile::expansion::Slot::counters(#text, true)),
        Kind::OptionalCounters => quote!(::bittile::expansion::Slot::counters(#text, #name)),
        Kind::Value => {
            quote_spanned!(name.span()=> ::bittile::expansion::Slot::value(#text, ::bittile::expansion::Spelling(&#name).text()))
        }
        Kind::Tiling | Kind::Tuned => return None,
    })
}
