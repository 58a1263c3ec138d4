//! The event hook, and which events reach it.

use alloc::boxed::Box;

use crate::Event;
use crate::pool_kind::{Cap, PoolKind};

pub(crate) type Hook = Box<dyn FnMut(&Event<'_>) + Send>;

#[derive(Default)]
pub(crate) struct Events(pub(crate) Option<Hook>);

impl Events {
    #[inline]
    pub(crate) fn emit<'a>(&mut self, pool: PoolKind, event: impl FnOnce() -> Event<'a>) {
        if let Some(hook) = self.0.as_mut().filter(|_| pool.cap() == Cap::Budget) {
            hook(&event());
        }
    }
}
