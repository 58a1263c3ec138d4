//! Numbers the labels of a file that is being read, so that each text is stored once.

use std::collections::HashMap;
use std::sync::Arc;

use crate::ReadError;
use crate::allowance::Allowance;
use crate::limits::Limit;

/// The number of an allocation's label, if it has one.
pub(crate) type Label = Option<u32>;

/// About what the tables below spend on a label, besides its text.
const OVERHEAD_BYTES: u64 = 64;

#[derive(Debug)]
pub(crate) struct Labels {
    pub(crate) texts: Vec<Arc<str>>,
    numbers: HashMap<Arc<str>, u32>,
    bytes: u64,
    allowance: Allowance,
}

impl Labels {
    pub(crate) fn new(allowance: Allowance) -> Self {
        Self { texts: Vec::new(), numbers: HashMap::new(), bytes: 0, allowance }
    }

    /// An empty text is no label.
    pub(crate) fn label(&mut self, text: &str) -> Result<Label, ReadError> {
        (!text.is_empty()).then(|| self.number(text)).transpose()
    }

    pub(crate) fn number(&mut self, text: &str) -> Result<u32, ReadError> {
        if let Some(&known) = self.numbers.get(text) {
            return Ok(known);
        }
        self.bytes += text.len() as u64 + OVERHEAD_BYTES;
        self.allowance.check(Limit::DISTINCT_LABEL_BYTES, self.bytes)?;
        let (text, number) = (Arc::<str>::from(text), self.texts.len() as u32);
        self.texts.push(text.clone());
        self.numbers.insert(text, number);
        Ok(number)
    }

    pub(crate) fn text(&self, number: u32) -> &str {
        &self.texts[number as usize]
    }
}
