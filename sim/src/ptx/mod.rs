//! PTX as text: tokens, syntax, and which target and version has which instruction.

mod availability;
mod inline;
mod lexer;
mod parser;
mod syntax;

pub use availability::{Target, check_available};
pub use parser::parse;
pub use syntax::*;
