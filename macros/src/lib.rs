//! The kernel attributes of bittile. Use them through the `bittile` crate, whose paths they expand to.
//!
//! They keep the function, rewrite its device control flow, and write its launcher. The body is not interpreted here:
//! rustc checks it, and running it builds the kernel.

mod attribute;
mod carried;
mod control;
mod launcher;
mod signature;

use proc_macro::TokenStream;
use proc_macro2::TokenStream as Tokens;
use quote::{ToTokens, quote};
use syn::ItemFn;

/// Makes a function a GPU kernel, and adds a module of the same name that compiles and launches it.
///
/// | Option | Meaning |
/// |---|---|
/// | `grid = [x, y, z]` | Blocks along one to three axes, or a call that gives them. The expressions see the parameters, and the tiling as `t`. |
/// | `tune(m = [..], ..)` | Values to try for `m`, `n`, `k`, `warps`, `stages`, `blocks`, `split`, `persistent`, `cluster`, `ping_pong`, `evict_first` and `prefetch`. |
/// | `bits = 2..=8` or `[4, 8]` | The widths of weights that the kernel takes. |
/// | `scales = [channel, group(128)]` | Their scales: `tensor`, `channel`, `group`, `group(G)` or `block(R, C)`. |
/// | `id = "my_crate.gemm"` | Its name in bundles and tuning results. The default is its module and its name. |
///
/// Only `grid` is required. `docs/language.md` describes the language and the generated module.
#[proc_macro_attribute]
pub fn quant_kernel(options: TokenStream, item: TokenStream) -> TokenStream {
    expand(item, |function| {
        let options = attribute::Options::parse(options.into())?;
        let mut signature = signature::Signature::of(function)?;
        options.mark_tuned(&mut signature.parameters)?;
        let module = launcher::generate(function, &options, &signature)?;
        // rustc cannot see that the grid uses a parameter.
        let grid = options.grid.iter().map(ToTokens::to_token_stream).collect::<Tokens>().to_string();
        let in_grid =
            |name: &&syn::Ident| grid.split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| *name == word);
        let names = signature.parameters.iter().map(|parameter| &parameter.name).filter(in_grid);
        function.block.stmts.splice(..0, names.map(|name| syn::parse_quote!(let _ = &#name;)));
        Ok(module)
    })
}

/// Lets a function that kernels call use `range` and `when` in `for`, `while` and `if`. Other functions need no attribute.
#[proc_macro_attribute]
pub fn device_fn(options: TokenStream, item: TokenStream) -> TokenStream {
    expand(item, |_| match Tokens::from(options) {
        options if options.is_empty() => Ok(options),
        options => Err(syn::Error::new_spanned(options, "`device_fn` takes no options")),
    })
}

/// The function comes back whatever fails, so that editors still complete a half-typed kernel.
fn expand(item: TokenStream, companion: impl FnOnce(&mut ItemFn) -> syn::Result<Tokens>) -> TokenStream {
    let mut function: ItemFn = match syn::parse(item.clone()) {
        Ok(function) => function,
        Err(error) => return TokenStream::from_iter([error.into_compile_error().into(), item]),
    };
    let companion = companion(&mut function).unwrap_or_else(syn::Error::into_compile_error);
    let errors = control::rewrite(&mut function).into_iter().map(syn::Error::into_compile_error);
    let function = function.into_token_stream();
    quote!(#(#errors)* #[allow(clippy::too_many_arguments)] #function #companion).into()
}
