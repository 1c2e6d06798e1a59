//! What the compiler says when it refuses a kernel.

use std::fmt;
use std::panic::Location;

/// A place in a kernel's Rust source.
pub type Site = &'static Location<'static>;

/// A refusal: the cause, the user's line where there is one, and a way out.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Diagnostic {
    /// The line of the kernel that is at fault.
    pub location: Option<Site>,
    /// The cause.
    pub message: String,
    /// What to change.
    pub help: Option<String>,
}

impl Diagnostic {
    /// A refusal that belongs to no line.
    pub fn new(message: impl Into<String>) -> Self {
        Self { location: None, message: message.into(), help: None }
    }

    /// A refusal of the code at `location`.
    pub fn at(location: Site, message: impl Into<String>) -> Self {
        Self { location: Some(location), ..Self::new(message) }
    }

    /// Adds the way out.
    #[must_use]
    pub fn help(self, help: impl Into<String>) -> Self {
        Self { help: Some(help.into()), ..self }
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(location) = self.location {
            write!(f, "{location}: ")?;
        }
        f.write_str(&self.message)?;
        self.help.iter().try_for_each(|help| write!(f, "; {help}"))
    }
}

impl std::error::Error for Diagnostic {}

pub(crate) type Result<T> = std::result::Result<T, Diagnostic>;
