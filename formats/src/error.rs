//! The one error type of this crate. Every message names its cause, and the file and layer where there is one.

use std::path::{Path, PathBuf};

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a scheme, a tensor or a checkpoint was refused.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A scheme does not parse, or its parts do not go together.
    #[error("invalid scheme: {0}")]
    Scheme(String),
    /// Data is malformed, or contradicts its description.
    #[error("{0}")]
    Invalid(String),
    /// The input is well formed, but needs arithmetic that bittile does not implement.
    #[error("{0} is not supported")]
    Unsupported(String),
    /// The input is past a documented limit.
    #[error("{0}")]
    Limit(String),
    /// A layer, block or tensor that was asked for does not exist.
    #[error("{0}")]
    NotFound(String),
    /// The operating system refused a read or a write.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// Another error, with the file in which it was found.
    #[error("{}: {cause}", path.display())]
    InFile {
        /// The file, or the checkpoint's folder.
        path: PathBuf,
        /// What is wrong with it.
        cause: Box<Error>,
    },
    /// Another error, with the layer in which it was found.
    #[error("layer {layer}: {cause}")]
    InLayer {
        /// The layer's name in the checkpoint.
        layer: String,
        /// What is wrong with it.
        cause: Box<Error>,
    },
}

impl Error {
    /// The error without the file and layer around it, for matching on its kind.
    pub fn cause(&self) -> &Error {
        match self {
            Error::InFile { cause, .. } | Error::InLayer { cause, .. } => cause.cause(),
            other => other,
        }
    }

    /// Adds the name of the layer that the error is about.
    pub(crate) fn in_layer(self, layer: &str) -> Error {
        Error::InLayer { layer: layer.to_owned(), cause: Box::new(self) }
    }

    /// Adds the path of the file that the error is about.
    pub(crate) fn in_file(self, path: &Path) -> Error {
        Error::InFile { path: path.to_owned(), cause: Box::new(self) }
    }
}

/// Returns [`Error::Invalid`] with a formatted message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::Invalid(format!($($message)+)));
        }
    };
}
pub(crate) use ensure;
