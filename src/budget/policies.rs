//! What `auto` knows, which carries over from one request to the next.

use std::collections::HashMap;

use super::auto::{Experience, Policy};
use super::tuning::{Mode, Tuning};
use crate::decode::Budget;

/// The most nodes that `auto` takes. With more, a GPU reads the weights a second time, and a CPU gains nothing.
const MOST_ON_GPU: usize = 63;
const MOST_ON_CPU: usize = 31;

/// The largest trees that a budget stands for. `on_gpu` says whether every layer of the target is on one.
pub fn most_nodes(budget: Budget, on_gpu: bool) -> usize {
    match budget {
        Budget::Nodes(nodes) => nodes.into(),
        Budget::Auto if on_gpu => MOST_ON_GPU,
        Budget::Auto => MOST_ON_CPU,
    }
}

/// The budget to load an engine with, so that it has room for so many nodes and for all that `auto` may take.
pub fn room_for(nodes: u8) -> Budget {
    if usize::from(nodes) <= MOST_ON_CPU { Budget::Auto } else { Budget::Nodes(nodes.max(MOST_ON_GPU as u8)) }
}

/// One policy for each mode of request, with lookup and without.
#[derive(Default)]
pub struct Policies {
    /// `None` until the costs have been read or measured.
    pub tuning: Option<Tuning>,
    idle: HashMap<(Mode, bool), Policy>,
    /// That of the latest request, with its key if it is to be kept.
    current: Option<(Option<(Mode, bool)>, Policy)>,
}

impl Policies {
    /// Makes that mode's policy the current one. With no mode, it is a fresh policy that is forgotten afterwards.
    pub fn choose(&mut self, mode: Option<Mode>, lookup: bool, Tuning { costs, tuned }: &Tuning) {
        self.release();
        let key = mode.map(|mode| (mode, lookup));
        let mut policy = key.and_then(|key| self.idle.remove(&key)).unwrap_or_else(|| {
            let tuned = tuned.filter(|tuned| Some(tuned.mode) == mode);
            Policy::new(costs, tuned.map_or(Experience::NONE, |tuned| tuned.experience))
        });
        policy.start_prompt();
        self.current = Some((key.filter(|_| self.tuning.is_some()), policy));
    }

    /// Leaves no policy current.
    pub fn release(&mut self) {
        if let Some((Some(key), policy)) = self.current.take() {
            self.idle.insert(key, policy);
        }
    }

    pub fn current(&mut self) -> Option<&mut Policy> {
        self.current.as_mut().map(|(_, policy)| policy)
    }
}
