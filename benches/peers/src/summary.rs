//! The closing table, which sums up each section in a few of restow's figures.

use crate::table;

/// The rows gathered so far.
#[derive(Default)]
pub(crate) struct Summary(Vec<Vec<String>>);

impl Summary {
    pub(crate) fn add(&mut self, measure: impl ToString, figure: f64) {
        self.0.push(vec![measure.to_string(), table::figure(figure, 3)]);
    }

    pub(crate) fn print(mut self) {
        self.0.insert(0, ["measure", "figure"].map(str::to_owned).to_vec());
        table::print("Summary", &self.0);
    }
}
