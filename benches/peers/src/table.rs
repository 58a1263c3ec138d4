//! Figures for each contender, and their printing as Markdown that also reads well on a terminal.

use crate::subjects::Contender;

/// Prints `rows` under `title`. The first row is the header.
pub(crate) fn print(title: &str, rows: &[Vec<String>]) {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: Vec<_> = (0..rows[0].len()).filter_map(width).collect();
    let line = |row: &[String]| {
        let cells = row.iter().zip(&widths).map(|(cell, &width)| format!(" {cell:width$} |"));
        println!("|{}", cells.collect::<String>());
    };
    println!("\n### {title}\n");
    line(&rows[0]);
    line(&widths.iter().map(|&width| "-".repeat(width)).collect::<Vec<_>>());
    rows[1..].iter().for_each(|row| line(row));
}

pub(crate) fn geometric_mean(values: &[f64]) -> f64 {
    (values.iter().map(|value| value.ln()).sum::<f64>() / values.len() as f64).exp()
}

pub(crate) fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

pub(crate) fn largest(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().fold(f64::NEG_INFINITY, f64::max)
}

/// One value for each row and contender.
pub(crate) struct Grid<T> {
    contenders: Vec<Contender>,
    rows: Vec<(String, Vec<T>)>,
}

impl<T> Grid<T> {
    /// A grid with no rows, for those of `contenders` that this build has.
    pub(crate) fn new(contenders: &[Contender]) -> Self {
        Self { contenders: Contender::built(contenders), rows: Vec::new() }
    }

    /// Adds a row, which `measure` makes for all contenders together.
    pub(crate) fn row(
        &mut self,
        name: impl ToString,
        measure: impl FnOnce(&[Contender]) -> Vec<T>,
    ) {
        self.rows.push((name.to_string(), measure(&self.contenders)));
    }

    /// Adds a row, which `measure` makes one contender at a time.
    pub(crate) fn row_of_each(&mut self, name: impl ToString, measure: impl FnMut(Contender) -> T) {
        self.row(name, |contenders| contenders.iter().copied().map(measure).collect());
    }

    pub(crate) fn map<U>(&self, figure: impl Fn(&T) -> U) -> Grid<U> {
        let row =
            |(name, row): &(String, Vec<T>)| (name.clone(), row.iter().map(&figure).collect());
        Grid { contenders: self.contenders.clone(), rows: self.rows.iter().map(row).collect() }
    }

    /// The same grid with one contender fewer.
    pub(crate) fn without(mut self, contender: Contender) -> Self {
        if let Some(column) = self.contenders.iter().position(|&c| c == contender) {
            self.contenders.remove(column);
            self.rows.iter_mut().for_each(|(_, row)| drop(row.remove(column)));
        }
        self
    }

    pub(crate) fn print_with(&self, title: &str, cell: impl Fn(&T) -> String) {
        let names = self.contenders.iter().map(|contender| contender.name().to_owned());
        let mut rows = vec![[String::new()].into_iter().chain(names).collect()];
        for (name, row) in &self.rows {
            rows.push([name.clone()].into_iter().chain(row.iter().map(&cell)).collect());
        }
        print(title, &rows);
    }
}

/// Lower is better, and infinity stands for a workload that did not fit.
impl Grid<f64> {
    /// A contender's figures, row by row.
    pub(crate) fn column(&self, contender: Contender) -> Vec<f64> {
        let column = self.contenders.iter().position(|&c| c == contender);
        self.rows.iter().map(|(_, row)| row[column.expect("it was measured")]).collect()
    }

    pub(crate) fn worst(&self, contender: Contender) -> f64 {
        largest(self.column(contender))
    }

    pub(crate) fn mean(&self, contender: Contender) -> f64 {
        geometric_mean(&self.column(contender))
    }

    pub(crate) fn print(&self, title: &str, decimals: usize) {
        self.print_with(title, |&value| figure(value, decimals));
    }

    /// Prints it with the geometric mean and the worst of each column below.
    pub(crate) fn print_summed_up(&self, title: &str, decimals: usize) {
        let mut whole = self.map(|&value| value);
        whole.row_of_each("geometric mean", |contender| self.mean(contender));
        whole.row_of_each("worst", |contender| self.worst(contender));
        whole.print(title, decimals);
    }
}

pub(crate) fn figure(value: f64, decimals: usize) -> String {
    if value.is_finite() { format!("{value:.decimals$}") } else { "no fit".to_owned() }
}
