//! Giving the device to another program for a while.

use restow_storage::{CopyQueue, Storage};

use crate::call::Step;
use crate::error::Result;
use crate::spilling::{fetching, sleep, waking};
use crate::swapping::Swapper;
use crate::{Asleep, Error, Layout, Manager};

impl<S: Storage> Manager<S> {
    /// Sends every allocation to the host, and gives the device's memory back. Blocks until that is done.
    /// Handles stay good: they can be read, written and dropped, and an operation fetches what it needs.
    ///
    /// A [capture](crate::Capture)'s allocations leave too if they lie in an arena, and come back to the
    /// same addresses. The result says how many bytes had to stay, and why.
    ///
    /// It takes as much host memory as it needs, or at most the cap of a manager that
    /// [spills](crate::Config::spill).
    ///
    /// # Errors
    /// [`Error::Full`] if the host had room for only some allocations, which have left. [`Error::Invalid`]
    /// in the stable layout, [`Error::Capturing`], or the back end's.
    pub fn sleep(&self, queue: &mut dyn CopyQueue<S>) -> Result<Asleep> {
        if self.config.layout == Layout::Stable {
            return Err(Error::Invalid(
                "the stable layout cannot sleep, since its addresses must stay good",
            ));
        }
        let sent = self.swapping(queue, sleep::send_all_away);
        if let Ok(()) | Err(Error::Full(_)) = sent {
            // An arena wakes at the size that it has now.
            self.cleanup(queue)?;
        }
        sent?;
        self.swapping(queue, sleep::send_captures_away)?;
        self.blocking(Some(queue), |state, call| {
            sleep::empty_arenas(&mut state.swapper(call))?;
            Ok(sleep::what_stays(&state.core))
        })
    }

    /// Brings back all that [`sleep`](Self::sleep) sent away. It waits only for the allocations of captures:
    /// the work that uses any other waits for its copy. Where the allocations fit only as tightly as they lay
    /// before, it rebuilds their old pages, which blocks and takes another trip to the host.
    ///
    /// # Errors
    /// [`Error::Full`] if some no longer fit, because other allocations or programs have taken their room or
    /// the budget has fallen. They stay on the host until an operation or another wake needs them.
    /// [`Error::Capturing`], or the back end's.
    pub fn wake(&self, queue: &mut dyn CopyQueue<S>) -> Result<()> {
        let bring_back = |it: &mut Swapper<S>| {
            fetching::bring_back(it, it.swap.asleep().map(|it| it.0).collect())
        };
        let pages = {
            let state = self.current();
            waking::old_pages(&state.core, &state.swap)
        };
        match self.swapping(queue, bring_back) {
            Err(Error::Full(_)) if !pages.is_empty() => {
                self.swapping(queue, |swapper| waking::rebuild(swapper, &pages))?;
                self.swapping(queue, bring_back)
            }
            woken => woken,
        }
    }

    /// Runs `work`, which needs a queue that it may use.
    fn swapping(
        &self,
        queue: &mut dyn CopyQueue<S>,
        work: impl Fn(&mut Swapper<S>) -> Step,
    ) -> Result<()> {
        self.blocking(Some(queue), |state, call| match call.has_queue() {
            true => work(&mut state.swapper(call)),
            false => Err(Error::Capturing.into()),
        })
    }
}
