//! An object of one of torchao's classes.

use crate::Result;
use crate::checkpoint::json::Object;

pub(super) struct Tagged {
    pub class: String,
    pub fields: Object,
}

impl Tagged {
    pub fn new(object: &Object) -> Result<Self> {
        Ok(Tagged { class: object.require(&["_type"])?, fields: object.require(&["_data"])? })
    }

    /// A field that is such an object itself.
    pub fn object(&self, key: &str) -> Result<Option<Tagged>> {
        self.fields.get(key)?.as_ref().map(Tagged::new).transpose()
    }

    /// A field that is an element type, a member of an enum or a string, in lower case.
    pub fn word(&self, key: &str) -> Result<Option<String>> {
        match self.fields.get::<Object>(key) {
            Ok(own) => own.unwrap_or_default().word(&["_data"]),
            Err(_) => self.fields.word(&[key]),
        }
    }
}
