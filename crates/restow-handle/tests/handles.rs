//! Handles, bindings and tickets, as a manager sees them.
#![cfg(not(loom))]

use restow_handle::{Binding, Handle, HandleError, Inbox, Notice, Ticket};

fn drained(inbox: &Inbox) -> Vec<Notice> {
    let mut notices = vec![Notice::Returned(u64::MAX)];
    inbox.drain(&mut notices);
    notices
}

#[test]
fn owners_cross_threads() {
    fn shared<T: Send + Sync>(value: T) -> T {
        value
    }
    let inbox = shared(Inbox::new());
    let handle: Handle = shared(inbox.issue(1));
    let binding: Binding = shared(inbox.bind(&handle).unwrap());
    let ticket: Ticket = shared(inbox.ticket(9));
    std::thread::spawn(move || drop((handle, binding, ticket))).join().unwrap();
    assert_eq!(drained(&inbox), [Notice::Unbound(1), Notice::Freed(1), Notice::Returned(9)]);
}

#[test]
fn a_slot_is_freed_with_its_last_clone() {
    let inbox = Inbox::new();
    let handle = inbox.issue(3);
    let clone = handle.clone();
    assert_eq!(clone.id(), handle.id());
    drop(handle);
    assert_eq!(drained(&inbox), []);
    drop(clone);
    assert_eq!(drained(&inbox), [Notice::Freed(3)]);
    assert_eq!(drained(&inbox), []);
}

#[test]
fn neither_of_two_owners_without_memory_can_mutate() {
    let first = Handle::new();
    assert!(first.can_mut());
    let second = first.clone();
    assert!(!first.can_mut() && !second.can_mut());
    drop(first);
    assert!(second.can_mut());
}

#[test]
fn memory_given_later_reaches_every_clone_and_is_given_once() {
    let (inbox, other) = (Inbox::new(), Inbox::new());
    let handle = Handle::new();
    let clone = handle.clone();
    assert_eq!(inbox.slot(&clone), Err(HandleError::NoMemory));
    assert_eq!(inbox.assign(&handle, 5), Ok(()));
    assert_eq!(other.assign(&clone, 6), Err(HandleError::HasMemory));
    assert_eq!(inbox.slot(&clone), Ok(5));
    assert_eq!(other.bind(&clone).unwrap_err(), HandleError::Foreign);
    drop((handle, clone));
    assert_eq!((drained(&inbox), drained(&other)), (vec![Notice::Freed(5)], vec![]));
}

#[test]
fn ids_are_not_reused_with_slots() {
    let inbox = Inbox::new();
    let first = inbox.issue(0).id();
    assert!(inbox.issue(0).id() > first);
}

#[test]
fn a_handle_that_outlives_its_inbox_means_nothing_to_the_next() {
    for _ in 0..100 {
        let old = Inbox::new();
        let (handle, ticket) = (old.issue(1), old.ticket(2));
        drop(old.issue(3));
        drop(old);
        let new = Inbox::new();
        assert_eq!(new.slot(&handle), Err(HandleError::Foreign));
        assert!(!new.owns(&ticket));
        drop((handle, ticket));
        assert_eq!(drained(&new), []);
    }
}

#[test]
fn a_drain_gives_thousands_of_notices_in_order() {
    let (inbox, mut notices) = (Inbox::new(), Vec::new());
    (0..5000).for_each(|slot| drop(inbox.issue(slot)));
    inbox.drain(&mut notices);
    assert!(notices.into_iter().eq((0..5000).map(Notice::Freed)) && !inbox.has_notices());
}

#[test]
fn handles_made_of_spares_are_new_and_each_free_is_posted_once() {
    let (inbox, mut spares) = (Inbox::new(), restow_handle::Spares::default());
    let (mut notices, mut ids) = (Vec::new(), std::collections::HashSet::new());
    // More than a mailbox keeps spares of.
    for slots in [0..2000, 2000..2003, 2003..5000] {
        let handles: Vec<_> =
            slots.clone().map(|slot| inbox.issue_from(&mut spares, slot)).collect();
        for (handle, slot) in handles.iter().zip(slots.clone()) {
            assert!(ids.insert(handle.id()) && handle.can_mut() && inbox.slot(handle) == Ok(slot));
        }
        drop(handles);
        let (mut all, mut has_more) = (Vec::new(), true);
        while has_more {
            has_more = inbox.drain_lot(&mut notices, &mut spares);
            assert!(notices.len() <= 1024);
            all.append(&mut notices);
        }
        assert!(all.into_iter().eq(slots.map(Notice::Freed)));
    }
    drop(spares);
    assert!(!inbox.has_notices());
}
