//! Where a text lies among the others that a device holds: in pages of the caches, and in a slot.

/// The tokens in a page. A prompt can be cut after any page, so whole pages are what prompts share.
pub const PAGE_TOKENS: usize = 64;
/// The most texts that a device holds at once.
pub const MAX_SLOTS: usize = 64;

/// The room that all sequences of a blueprint have for texts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    pub slots: usize,
    /// A sequence has at least the pages that its own context needs, whatever this says.
    pub pages: usize,
}

impl Default for Capacity {
    fn default() -> Self {
        Self { slots: 1, pages: 0 }
    }
}

/// One text's memory. The same numbers serve every sequence on every device.
#[derive(Clone, Copy, Debug, Default)]
pub struct Place<'a> {
    /// The slot holds what cannot be cut by position: recurrent state, and the caches that keep only a window.
    pub slot: usize,
    /// The pages of the text, in order. An empty table stands for all pages in their own order.
    pub pages: &'a [u32],
}

impl Place<'_> {
    /// The page that holds a cell of the text. `ring` is the pages of each slot, in a cache that keeps only a window.
    pub fn page(&self, cell: usize, ring: Option<usize>) -> usize {
        let index = cell / PAGE_TOKENS;
        match ring {
            Some(pages) => self.slot * pages + index % pages,
            None if self.pages.is_empty() => index,
            None => self.pages[index] as usize,
        }
    }
}

/// The path that one text keeps of the tree that it evaluated last. The rest of the tree is forgotten.
#[derive(Clone, Copy)]
pub struct Commit<'a> {
    pub place: Place<'a>,
    /// The `start` and `log_offset` of the tree's passes.
    pub start: usize,
    pub log_offset: usize,
    /// The nodes from the root down.
    pub path: &'a [usize],
}
