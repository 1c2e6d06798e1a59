//! Rewrites `for .. in range(..)`, `while when(..)` and `if when(..)` to calls whose closures are traced once.
//!
//! The user's tokens keep their spans, so that each operation records its own line.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::visit::{self, Visit};
use syn::visit_mut::{self, VisitMut};
use syn::{Block, Error, Expr, ExprForLoop, ExprIf, ExprWhile, FnArg, Ident, ItemFn, Lifetime, Pat, Type};

use crate::carried::{Carried, Finder};

/// Rewrites the body in place. A construct that has an error is left out of it, so that rustc adds no second one.
pub fn rewrite(function: &mut ItemFn) -> Vec<Error> {
    let references = function.sig.inputs.iter().filter_map(mutable_reference).collect();
    let mut rewriter = Rewriter { references, errors: Vec::new() };
    rewriter.visit_block_mut(&mut function.block);
    rewriter.errors
}

fn mutable_reference(input: &FnArg) -> Option<Ident> {
    let FnArg::Typed(input) = input else { return None };
    match (&*input.pat, &*input.ty) {
        (Pat::Ident(binding), Type::Reference(ty)) if ty.mutability.is_some() => Some(binding.ident.clone()),
        _ => None,
    }
}

struct Rewriter {
    references: Vec<Ident>,
    errors: Vec<Error>,
}

impl VisitMut for Rewriter {
    fn visit_expr_mut(&mut self, expr: &mut Expr) {
        let rewritten = match expr {
            Expr::ForLoop(repeat) if calls(receiver(&repeat.expr), "range") => self.device_loop(repeat),
            Expr::While(repeat) if calls(&repeat.cond, "when") => self.device_while(repeat),
            Expr::If(branch) if calls(&branch.cond, "when") => self.device_branch(branch),
            _ => return visit_mut::visit_expr_mut(self, expr),
        };
        *expr = syn::parse_quote!({ #rewritten });
    }

    fn visit_item_mut(&mut self, _: &mut syn::Item) {}
}

impl Rewriter {
    fn device_loop(&mut self, repeat: &mut ExprForLoop) -> TokenStream {
        let mut finder = Finder::new(&self.references);
        finder.visit_expr_for_loop(repeat);
        let state = State(finder.found);
        if self.escapes("loop", |escapes| escapes.visit_block(&repeat.body)) {
            let range = &repeat.expr;
            return quote!(let _ = #range;);
        }
        self.visit_block_mut(&mut repeat.body);
        let (index, range, span) = (&repeat.pat, &repeat.expr, repeat.for_token.span);
        let (initial, body) = (state.initial(span), state.closure(quote!(#index,), &repeat.body));
        state.finish(quote_spanned!(span=> ::bittile::expansion::for_loop(#range, #initial, #body)))
    }

    fn device_while(&mut self, repeat: &mut ExprWhile) -> TokenStream {
        let mut finder = Finder::new(&self.references);
        finder.visit_expr_while(repeat);
        let state = State(finder.found);
        let escapes = self.escapes("loop", |escapes| {
            escapes.visit_expr(&repeat.cond);
            escapes.visit_block(&repeat.body);
        });
        if escapes {
            return quote!();
        }
        self.visit_block_mut(&mut repeat.body);
        let (test, span) = (&repeat.cond, repeat.while_token.span);
        let (initial, yields) = (state.initial(span), state.initial(Span::call_site()));
        let (test, body) = (state.around(quote!(), quote!((#test, #yields))), state.closure(quote!(), &repeat.body));
        state.finish(quote_spanned!(span=> ::bittile::expansion::while_loop(#initial, #test, #body)))
    }

    fn device_branch(&mut self, branch: &mut ExprIf) -> TokenStream {
        let mut finder = Finder::new(&self.references);
        finder.visit_expr_if(branch);
        let state = State(finder.found);
        let mut no: Block = match branch.else_branch.take().map(|(_, otherwise)| *otherwise) {
            Some(Expr::Block(otherwise)) => otherwise.block,
            otherwise => syn::parse_quote!({ #otherwise }),
        };
        if self.escapes("branch", |escapes| [&branch.then_branch, &no].into_iter().for_each(|b| escapes.visit_block(b)))
        {
            let test = &branch.cond;
            return quote!(let _ = #test;);
        }
        self.visit_block_mut(&mut branch.then_branch);
        self.visit_block_mut(&mut no);
        let (test, span) = (&branch.cond, branch.if_token.span);
        let (initial, [yes, no]) =
            (state.initial(span), [&branch.then_branch, &no].map(|b| state.closure(quote!(), b)));
        state.finish(quote_spanned!(span=> ::bittile::expansion::branch(#test, #initial, #yes, #no)))
    }

    fn escapes(&mut self, construct: &'static str, search: impl FnOnce(&mut Escapes)) -> bool {
        let mut escapes = Escapes { construct, loops: 0, labels: Vec::new(), errors: Vec::new() };
        search(&mut escapes);
        let found = !escapes.errors.is_empty();
        self.errors.extend(escapes.errors);
        found
    }
}

fn calls(expr: &Expr, function: &str) -> bool {
    match expr {
        Expr::Group(group) => calls(&group.expr, function),
        Expr::Paren(paren) => calls(&paren.expr, function),
        Expr::Call(call) => {
            matches!(&*call.func, Expr::Path(path) if path.path.segments.last().is_some_and(|last| last.ident == function))
        }
        _ => false,
    }
}

/// The carried variables. They travel as `(a, (b, ()))`, which has no limit on its length.
///
/// `clone` and `clone_from` are called as methods because those see through a `&mut`.
struct State(Vec<Carried>);

impl State {
    fn nest(&self, span: Span, each: impl Fn(&Ident, Ident) -> TokenStream) -> TokenStream {
        self.0.iter().enumerate().rev().fold(quote!(()), |rest, (index, carried)| {
            let first = each(&carried.name, slot(index));
            quote_spanned!(span=> (#first, #rest))
        })
    }

    fn initial(&self, span: Span) -> TokenStream {
        self.nest(span, |name, _| quote_spanned!(name.span()=> #name.clone()))
    }

    fn closure(&self, index: TokenStream, body: &Block) -> TokenStream {
        let yields = (!self.0.is_empty()).then(|| self.initial(Span::call_site()));
        self.around(index, quote!(let () = #body; #yields))
    }

    /// A closure that gives the variables their names again, and then runs `body`.
    fn around(&self, index: TokenStream, body: TokenStream) -> TokenStream {
        let slots = self.nest(Span::call_site(), |_, slot| quote!(mut #slot));
        let bindings = self.0.iter().enumerate().map(|(index, Carried { name, is_reference })| {
            let slot = slot(index);
            let binding = if *is_reference { quote!(#name = &mut #slot) } else { quote!(mut #name = #slot) };
            quote!(#[allow(unused_mut, unused_assignments)] let #binding;)
        });
        quote!(|#index #[allow(unused_mut)] #slots| { #(#bindings)* #body })
    }

    fn finish(&self, call: TokenStream) -> TokenStream {
        let slots = self.nest(Span::call_site(), |_, slot| slot.into_token_stream());
        let (names, results) = (self.0.iter().map(|carried| &carried.name), (0..self.0.len()).map(slot));
        quote!(#[allow(clippy::clone_on_copy)] let #slots = #call; #(#names.clone_from(&#results);)*)
    }
}

fn slot(index: usize) -> Ident {
    Ident::new(&format!("carried_{index}"), Span::mixed_site())
}

/// Finds jumps out of a body. In the closure they would mean something else, or end the trace early.
struct Escapes {
    construct: &'static str,
    /// Rust loops that are open inside the body, and their labels.
    loops: usize,
    labels: Vec<Lifetime>,
    errors: Vec<Error>,
}

impl Escapes {
    fn refuse(&mut self, token: impl Spanned, keyword: &str) {
        let message = format!(
            "`{keyword}` cannot leave a device {}, whose body is traced once; put what it should skip under `if when(..)`",
            self.construct
        );
        self.errors.push(Error::new(token.span(), message));
    }

    fn leaves(&self, label: Option<&Lifetime>) -> bool {
        label.map_or(self.loops == 0, |label| !self.labels.iter().any(|own| own.ident == label.ident))
    }
}

impl Visit<'_> for Escapes {
    fn visit_expr(&mut self, expr: &Expr) {
        match expr {
            Expr::Closure(_) | Expr::Async(_) => return,
            Expr::Return(jump) => self.refuse(jump.return_token, "return"),
            Expr::Try(jump) => self.refuse(jump.question_token, "?"),
            Expr::Break(jump) if self.leaves(jump.label.as_ref()) => self.refuse(jump.break_token, "break"),
            Expr::Continue(jump) if self.leaves(jump.label.as_ref()) => self.refuse(jump.continue_token, "continue"),
            _ => {}
        }
        let (loops, labels) = (self.loops, self.labels.len());
        self.loops += usize::from(matches!(expr, Expr::ForLoop(_) | Expr::While(_) | Expr::Loop(_)));
        visit::visit_expr(self, expr);
        self.loops = loops;
        self.labels.truncate(labels);
    }

    fn visit_label(&mut self, label: &syn::Label) {
        self.labels.push(label.name.clone());
    }

    fn visit_item(&mut self, _: &syn::Item) {}
}

/// What a chain of methods is called on.
fn receiver(expr: &Expr) -> &Expr {
    if let Expr::MethodCall(call) = expr { receiver(&call.receiver) } else { expr }
}
