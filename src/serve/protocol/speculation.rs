//! A request's own options for speculation, in its object `draftree`.

use super::fields::Fields;
use crate::serve::error::Result;

#[derive(Clone, Copy, Default)]
pub struct Speculation {
    /// The nodes of each tree, in place of the server's budget. Zero is plain decoding.
    pub budget: Option<u8>,
    /// Whether the chunks of a stream list each step.
    pub steps: bool,
}

impl Speculation {
    pub(super) fn read(fields: &Fields<'_>) -> Result<Self> {
        let Some(own) = fields.object("draftree")? else { return Ok(Self::default()) };
        let mut keys = fields.get("draftree").and_then(|own| own.as_object()).into_iter().flat_map(|own| own.keys());
        if let Some(key) = keys.find(|key| !matches!(key.as_str(), "budget" | "steps")) {
            return Err(own.error(key, "is not an option: there are `budget` and `steps`"));
        }
        let budget = own.count("budget", 0..=u8::MAX.into())?.map(|nodes| nodes as u8);
        Ok(Self { budget, steps: own.flag("steps")?.unwrap_or(false) })
    }
}
