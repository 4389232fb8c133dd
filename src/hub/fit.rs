//! The drafts that fit a model which has no partner. A fine-tune keeps the shape of its base, and so takes its drafts.

use serde::Deserialize;

use super::catalog::Catalog;
use crate::model::Model;
use crate::support::setting::DRAFT;

/// What a target must have in common with the one that a draft was made for.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct TargetShape {
    architecture: String,
    width: usize,
    layers: usize,
    vocabulary: usize,
}

/// The notice for a target that was given no draft, if the catalog has some for its shape. `name` is the user's word for it.
pub fn fitting_drafts(name: &str, target: &Model) -> Option<String> {
    // A built-in entry with no partner is meant to have none.
    if Catalog::built_in().ok()?.get(name).is_some() {
        return None;
    }
    let (architecture, layers) = (target.architecture.clone(), target.layers.len());
    let shape = TargetShape { architecture, width: target.width, layers, vocabulary: target.vocabulary() };
    let catalog = Catalog::load().ok()?;
    let fitting = catalog.entries().iter().filter(|entry| entry.fits.contains(&shape));
    let names = Vec::from_iter(fitting.map(|entry| entry.name.as_str()));
    Some(format!(
        "this model has no partner, but these drafts were made for its shape: {}. Try that of its base model, as in \
         {DRAFT} {}, and `draftree bench` will tell what it gains",
        names.join(", "),
        names.first()?
    ))
}
