//! Every interleaving of drops, bindings and drains. Built with `RUSTFLAGS="--cfg loom"`.
#![cfg(loom)]

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::thread;
use restow_handle::{Handle, Inbox, Notice, Spares};

fn drain_into(inbox: &Inbox, all: &mut Vec<Notice>) {
    let mut notices = Vec::new();
    inbox.drain(&mut notices);
    all.extend(notices);
}

#[test]
fn racing_drops_and_drains_give_each_notice_once_and_in_order() {
    loom::model(|| {
        let inbox = Inbox::new();
        let handle = inbox.issue(1);
        let binding = inbox.bind(&handle).unwrap();
        let threads = [thread::spawn(move || drop(handle)), thread::spawn(move || drop(binding))];
        let mut all = Vec::new();
        drain_into(&inbox, &mut all);
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        drain_into(&inbox, &mut all);
        assert_eq!(all, [Notice::Unbound(1), Notice::Freed(1)]);
    });
}

#[test]
fn a_handle_that_is_issued_while_the_last_owners_let_go_is_new_and_posts_only_its_own_notice() {
    loom::model(|| {
        let (inbox, mut spares, mut all) = (Inbox::new(), Spares::default(), Vec::new());
        let old = inbox.issue(1);
        let (clone, old_id) = (old.clone(), old.id());
        let threads = [old, clone].map(|handle| thread::spawn(move || drop(handle)));
        inbox.drain_lot(&mut all, &mut spares);
        let new = inbox.issue_from(&mut spares, 2);
        assert!(new.can_mut() && new.id() != old_id && inbox.slot(&new) == Ok(2));
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        drop((new, spares));
        drain_into(&inbox, &mut all);
        assert_eq!(all, [Notice::Freed(1), Notice::Freed(2)]);
    });
}

#[test]
fn a_held_binding_is_seen_whatever_clones_come_and_go() {
    loom::model(|| {
        let inbox = Inbox::new();
        let handle = inbox.issue(1);
        let binding = inbox.bind(&handle).unwrap();
        let clone = handle.clone();
        let thread = thread::spawn(move || drop((clone.clone(), clone)));
        let mut all = Vec::new();
        drain_into(&inbox, &mut all);
        assert!(!handle.can_mut());
        thread.join().unwrap();
        drain_into(&inbox, &mut all);
        assert_eq!(all, []);
        drop(binding);
    });
}

#[test]
fn a_sole_owner_comes_after_all_that_the_others_did() {
    loom::model(|| {
        let handle = Handle::new();
        let bytes = Arc::new(UnsafeCell::new(0));
        let (clone, theirs) = (handle.clone(), bytes.clone());
        // loom fails the test if the two accesses are not ordered.
        let thread = thread::spawn(move || {
            theirs.with(|_| ());
            drop(clone);
        });
        if handle.can_mut() {
            bytes.with_mut(|_| ());
        }
        thread.join().unwrap();
        assert!(handle.can_mut());
    });
}

#[test]
fn one_of_two_racing_managers_gives_the_memory() {
    loom::model(|| {
        let handle = Handle::new();
        let clone = handle.clone();
        let thread = thread::spawn(move || Inbox::new().assign(&clone, 1).is_ok());
        let here = Inbox::new().assign(&handle, 2).is_ok();
        assert_ne!(here, thread.join().unwrap());
    });
}

#[test]
fn a_late_drop_never_reaches_the_next_inbox() {
    loom::model(|| {
        let old = Inbox::new();
        let handle = old.issue(1);
        let thread = thread::spawn(move || drop(handle));
        drop(old);
        let new = Inbox::new();
        thread.join().unwrap();
        let mut all = Vec::new();
        drain_into(&new, &mut all);
        assert_eq!(all, []);
    });
}
