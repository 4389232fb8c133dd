//! Indices into a blueprint's lists. Each list has its own type of index, so that they cannot be mixed up.

macro_rules! ids {
    ($($id:ident),*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub struct $id(pub usize);
    )*};
}

ids!(MatrixId, ExpertsId, VectorId, BufferId, SequenceId, CacheId, StateId, ProgramId);
