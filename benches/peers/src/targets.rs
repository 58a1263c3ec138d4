//! The closing table: each of restow's figures beside its target.

use crate::table;

/// What a figure must be.
#[derive(Clone, Copy)]
pub(crate) enum Target {
    AtMost(f64),
    AtLeast(f64),
    Below(f64),
    Above(f64),
}

impl Target {
    fn is_met_by(self, figure: f64) -> bool {
        figure.is_finite()
            && match self {
                Self::AtMost(limit) => figure <= limit,
                Self::AtLeast(limit) => figure >= limit,
                Self::Below(limit) => figure < limit,
                Self::Above(limit) => figure > limit,
            }
    }
}

/// The rows gathered so far.
#[derive(Default)]
pub(crate) struct Targets(Vec<Vec<String>>);

impl Targets {
    pub(crate) fn check(&mut self, measure: impl ToString, figure: f64, target: Target) {
        let wanted = match target {
            Target::AtMost(limit) => format!("≤ {limit}"),
            Target::AtLeast(limit) => format!("≥ {limit}"),
            Target::Below(limit) => format!("< {limit}"),
            Target::Above(limit) => format!("> {limit}"),
        };
        let verdict = if target.is_met_by(figure) { "met" } else { "MISSED" };
        self.0.push(vec![
            measure.to_string(),
            table::figure(figure, 3),
            wanted,
            verdict.to_owned(),
        ]);
    }

    pub(crate) fn print(mut self) {
        self.0.insert(0, ["measure", "figure", "target", ""].map(str::to_owned).to_vec());
        table::print("Targets", &self.0);
    }
}
