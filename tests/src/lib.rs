//! What the tests of the manager share: a model that the property tests, the fault sweep, the fuzz
//! target and the soak all drive, and a checker of the event stream.

mod journal;
mod model;
mod random;

pub use journal::Journal;
pub use model::{Counts, Kind, Mix, Model, Op, Setup};
pub use random::{Rng, pattern};
