//! The options of `#[quant_kernel(..)]`.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote};
use syn::meta::ParseNestedMeta;
use syn::parse::Parser;
use syn::{Error, Expr, ExprArray, Ident, LitStr, Result};

use crate::signature::{Kind, Parameter};

const AXES: [&str; 12] = [
    "m",
    "n",
    "k",
    "warps",
    "stages",
    "blocks",
    "split",
    "persistent",
    "cluster",
    "ping_pong",
    "evict_first",
    "prefetch",
];

#[derive(Default)]
pub struct Options {
    pub id: Option<LitStr>,
    pub grid: Vec<Expr>,
    /// Whether `grid` holds one call, which gives all the axes.
    pub grid_is_call: bool,
    /// Each field of the tiling, or parameter of the kernel, that varies, with an array of its values.
    pub tune: Vec<(Ident, Expr)>,
    /// Something to iterate over.
    pub bits: Option<TokenStream>,
    /// Values of `expansion::Scales`.
    pub scales: Option<Vec<TokenStream>>,
}

impl Options {
    pub fn parse(tokens: TokenStream) -> Result<Self> {
        let (mut options, mut seen) = (Self::default(), Vec::new());
        let parser = syn::meta::parser(|meta| {
            let name = once(&meta, &mut seen)?;
            match name.to_string().as_str() {
                "id" => options.id = Some(id(meta.value()?.parse()?)?),
                "grid" => (options.grid, options.grid_is_call) = grid(meta.value()?.parse()?)?,
                "tune" => options.tune = tune(&meta)?,
                "bits" => options.bits = Some(bits(&meta.value()?.parse()?)),
                "scales" => options.scales = Some(list(&meta.value()?.parse()?)?.map(scales).collect::<Result<_>>()?),
                _ => return Err(meta.error("unknown option: expected `grid`, `tune`, `bits`, `scales` or `id`")),
            }
            Ok(())
        });
        parser.parse2(tokens)?;
        if options.grid.is_empty() {
            let message = "a kernel needs a grid, such as `grid = [out.rows().div_ceil(t.m)]`";
            return Err(Error::new(Span::call_site(), message));
        }
        Ok(options)
    }

    /// Marks the parameters that `tune(..)` names, and refuses any other name that a tiling lacks.
    pub fn mark_tuned(&self, parameters: &mut [Parameter]) -> Result<()> {
        for (name, _) in self.tune.iter().filter(|(name, _)| !is_field(name)) {
            let Some(parameter) = parameters.iter_mut().find(|parameter| parameter.name == *name) else {
                let fields = AXES.join(", ");
                let message =
                    format!("a tiling has no `{name}`: expected one of {fields}, or a parameter `{name}: i32`");
                return Err(Error::new_spanned(name, message));
            };
            if parameter.ty.to_token_stream().to_string() != "i32" {
                return Err(Error::new_spanned(&parameter.ty, "a tuned parameter is an `i32`"));
            }
            parameter.kind = Kind::Tuned;
        }
        Ok(())
    }
}

pub fn is_field(name: &Ident) -> bool {
    AXES.iter().any(|known| name == known)
}

fn once(meta: &ParseNestedMeta, seen: &mut Vec<Ident>) -> Result<Ident> {
    let name = meta.path.require_ident()?;
    if seen.contains(name) {
        return Err(meta.error(format!("`{name}` is given twice")));
    }
    seen.push(name.clone());
    Ok(name.clone())
}

fn list(array: &ExprArray) -> Result<impl Iterator<Item = &Expr>> {
    if array.elems.is_empty() {
        return Err(Error::new_spanned(array, "this list needs at least one entry"));
    }
    Ok(array.elems.iter())
}

/// Keys set an id off by brackets and spaces.
fn id(text: LitStr) -> Result<LitStr> {
    let allowed = |letter: char| letter.is_alphanumeric() || "_-.:/#".contains(letter);
    if text.value().is_empty() || !text.value().chars().all(allowed) {
        return Err(Error::new_spanned(text, "an id is made of letters, digits and `_-.:/#`"));
    }
    Ok(text)
}

fn grid(value: Expr) -> Result<(Vec<Expr>, bool)> {
    if matches!(value, Expr::Call(_) | Expr::MethodCall(_)) {
        return Ok((vec![value], true));
    }
    let axes: &ExprArray = &syn::parse2(quote!(#value))?;
    match axes.elems.get(3) {
        Some(fourth) => Err(Error::new_spanned(fourth, "a grid has at most 3 axes")),
        None => Ok((list(axes)?.cloned().collect(), false)),
    }
}

fn tune(meta: &ParseNestedMeta) -> Result<Vec<(Ident, Expr)>> {
    let (mut axes, mut seen) = (Vec::new(), Vec::new());
    meta.parse_nested_meta(|axis| {
        let name = once(&axis, &mut seen)?;
        let values = axis.value()?.parse()?;
        if let Expr::Array(array) = &values {
            drop(list(array)?);
        }
        axes.push((name, values));
        Ok(())
    })?;
    Ok(axes)
}

fn bits(widths: &Expr) -> TokenStream {
    if matches!(widths, Expr::Lit(_)) { quote!([#widths]) } else { quote!(#widths) }
}

fn scales(entry: &Expr) -> Result<TokenStream> {
    let (name, sizes) = match entry {
        Expr::Call(call) => (&*call.func, call.args.iter().collect()),
        name => (name, Vec::new()),
    };
    let variant = match (quote!(#name).to_string().as_str(), sizes.as_slice()) {
        // Packing turns a tensor's scale into one per channel, and a block's into one per group.
        ("tensor" | "channel", []) => quote!(Channel),
        ("group", []) => quote!(AnyGroup),
        ("group", [columns]) | ("block", [_, columns]) => quote!(Group(#columns)),
        _ => {
            return Err(Error::new_spanned(
                entry,
                "expected `tensor`, `channel`, `group`, `group(G)` or `block(R, C)`",
            ));
        }
    };
    Ok(quote!(::bittile::expansion::Scales::#variant))
}
