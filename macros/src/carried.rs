//! Finds the outer variables that the body of a device loop or branch changes.
//!
//! Syntax cannot show every change. One that is missed here is still safe: the body becomes an `Fn` closure, so rustc
//! refuses it.

use syn::visit::{self, Visit};
use syn::{BinOp, Expr, Ident, Pat, UnOp};

/// Methods of arrays, `Vec` and `Option` that take `&mut self` without saying so in their name.
const MUTATING_METHODS: &str = "clear clone_from clone_from_slice copy_from_slice extend fill fill_with insert pop push \
    remove replace reverse rotate_left rotate_right swap take truncate";

pub struct Carried {
    pub name: Ident,
    /// Whether the variable is a `&mut` to what is carried.
    pub is_reference: bool,
}

pub struct Finder<'a> {
    /// The function's `&mut` parameters, which a call can change without any sign.
    references: &'a [Ident],
    /// Variables that the body itself has declared, innermost last.
    locals: Vec<Ident>,
    pub found: Vec<Carried>,
}

impl<'a> Finder<'a> {
    pub fn new(references: &'a [Ident]) -> Self {
        Self { references, locals: Vec::new(), found: Vec::new() }
    }

    fn scoped(&mut self, inside: impl FnOnce(&mut Self)) {
        let outer = self.locals.len();
        inside(self);
        self.locals.truncate(outer);
    }

    fn change(&mut self, place: &Expr) {
        match place {
            Expr::Path(path) => path.path.get_ident().into_iter().for_each(|name| self.add(name, false)),
            Expr::Unary(unary) if matches!(unary.op, UnOp::Deref(_)) => match &*unary.expr {
                Expr::Path(path) => path.path.get_ident().into_iter().for_each(|name| self.add(name, true)),
                inner => self.change(inner),
            },
            Expr::Field(field) => self.change(&field.base),
            Expr::Index(index) => self.change(&index.expr),
            Expr::Paren(paren) => self.change(&paren.expr),
            Expr::Group(group) => self.change(&group.expr),
            Expr::Tuple(tuple) => tuple.elems.iter().for_each(|part| self.change(part)),
            Expr::Array(array) => array.elems.iter().for_each(|part| self.change(part)),
            _ => {}
        }
    }

    fn add(&mut self, name: &Ident, is_reference: bool) {
        if self.locals.contains(name) {
            return;
        }
        let is_reference = is_reference || self.references.contains(name);
        match self.found.iter_mut().find(|carried| carried.name == *name) {
            Some(carried) => carried.is_reference |= is_reference,
            None => self.found.push(Carried { name: name.clone(), is_reference }),
        }
    }

    fn bind(&mut self, pattern: &Pat, value: &Expr) {
        self.visit_expr(value);
        if borrows_mutably(pattern) {
            self.change(value);
        }
    }
}

impl<'ast> Visit<'ast> for Finder<'_> {
    fn visit_expr(&mut self, expr: &'ast Expr) {
        match expr {
            Expr::Assign(assign) => self.change(&assign.left),
            Expr::Binary(binary) if assigns(&binary.op) => self.change(&binary.left),
            Expr::Reference(reference) if reference.mutability.is_some() => self.change(&reference.expr),
            Expr::MethodCall(call) if mutates(&call.method.to_string()) => self.change(&call.receiver),
            Expr::Path(path) if self.references.iter().any(|name| path.path.is_ident(name)) => self.change(expr),
            _ => {}
        }
        match expr {
            Expr::Closure(_) | Expr::While(_) => self.scoped(|this| visit::visit_expr(this, expr)),
            _ => visit::visit_expr(self, expr),
        }
    }

    fn visit_block(&mut self, block: &'ast syn::Block) {
        self.scoped(|this| visit::visit_block(this, block));
    }

    fn visit_local(&mut self, local: &'ast syn::Local) {
        if let Some(init) = &local.init {
            self.bind(&local.pat, &init.expr);
            init.diverge.iter().for_each(|(_, otherwise)| self.visit_expr(otherwise));
        }
        self.visit_pat(&local.pat);
    }

    fn visit_expr_let(&mut self, test: &'ast syn::ExprLet) {
        self.bind(&test.pat, &test.expr);
        self.visit_pat(&test.pat);
    }

    fn visit_expr_if(&mut self, branch: &'ast syn::ExprIf) {
        self.scoped(|this| {
            this.visit_expr(&branch.cond);
            this.visit_block(&branch.then_branch);
        });
        branch.else_branch.iter().for_each(|(_, otherwise)| self.visit_expr(otherwise));
    }

    fn visit_expr_for_loop(&mut self, repeat: &'ast syn::ExprForLoop) {
        self.visit_expr(&repeat.expr);
        self.scoped(|this| {
            this.visit_pat(&repeat.pat);
            this.visit_block(&repeat.body);
        });
    }

    fn visit_expr_match(&mut self, choice: &'ast syn::ExprMatch) {
        for arm in &choice.arms {
            self.bind(&arm.pat, &choice.expr);
            self.scoped(|this| this.visit_arm(arm));
        }
    }

    fn visit_pat_ident(&mut self, binding: &'ast syn::PatIdent) {
        self.locals.push(binding.ident.clone());
        visit::visit_pat_ident(self, binding);
    }

    fn visit_item(&mut self, _: &'ast syn::Item) {}
}

fn assigns(operator: &BinOp) -> bool {
    use BinOp::*;
    matches!(operator, AddAssign(_) | SubAssign(_) | MulAssign(_) | DivAssign(_) | RemAssign(_))
        || matches!(operator, BitXorAssign(_) | BitAndAssign(_) | BitOrAssign(_) | ShlAssign(_) | ShrAssign(_))
}

fn mutates(method: &str) -> bool {
    method.split('_').any(|word| word == "mut") || MUTATING_METHODS.split_whitespace().any(|known| known == method)
}

fn borrows_mutably(pattern: &Pat) -> bool {
    struct RefMut(bool);

    impl Visit<'_> for RefMut {
        fn visit_pat_ident(&mut self, binding: &syn::PatIdent) {
            self.0 |= binding.by_ref.is_some() && binding.mutability.is_some();
        }
    }

    let mut seen = RefMut(false);
    seen.visit_pat(pattern);
    seen.0
}
