//! The settings of the language models in a `config.json`. A multimodal model nests them, under one of several keys.

use super::json::Object;
use crate::Result;

/// Each has its own keys on top of those of the objects around it.
#[derive(Debug)]
pub(super) struct Models {
    pub text: Object,
    /// The second language model of one that speaks, with sizes of its own.
    talker: Option<Object>,
}

impl Models {
    pub fn new(whole: &Object) -> Result<Self> {
        // Some configs have a path or a name under these keys.
        let inner = |key: &str| whole.get::<Object>(key).ok().flatten();
        let text_of = |outer: Object| Ok(outer.get::<Object>("text_config")?.unwrap_or_default().over(&outer));
        let outer = ["thinker_config", "llm_config", "language_config"].into_iter().find_map(inner);
        let outer = outer.filter(|_| !whole.is_set("text_config")).unwrap_or_default();
        let text: Result<Object> = text_of(outer.over(whole));
        let around = whole.without(|key| key == "text_config");
        let has_talker = whole.is_set("talker_config") || whole.is_set("thinker_config");
        let talker = has_talker.then(|| text_of(inner("talker_config").unwrap_or_default().over(&around)));
        Ok(Self { text: text?, talker: talker.transpose()? })
    }

    /// The model that holds a tensor or a module.
    pub fn of(&self, name: &str) -> &Object {
        self.talker.as_ref().filter(|_| name.split('.').any(|part| part == "talker")).unwrap_or(&self.text)
    }
}
