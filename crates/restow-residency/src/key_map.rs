//! A map from keys to large values. It grows a few entries at a time, so no call rehashes a million.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;

use crate::allocation::Key;

/// This many neighbouring keys share a node of the tree, which keeps the tree shallow.
const GROUP: u32 = 32;

#[derive(Debug)]
struct Group<V> {
    values: [Option<V>; GROUP as usize],
    len: u32,
}

#[derive(Debug)]
pub(crate) struct KeyMap<V> {
    groups: BTreeMap<u32, Box<Group<V>>>,
    len: usize,
}

impl<V> Default for KeyMap<V> {
    fn default() -> Self {
        Self { groups: BTreeMap::new(), len: 0 }
    }
}

impl<V> KeyMap<V> {
    pub(crate) fn get(&self, Key(key): Key) -> Option<&V> {
        self.groups.get(&(key / GROUP))?.values[(key % GROUP) as usize].as_ref()
    }

    pub(crate) fn get_mut(&mut self, Key(key): Key) -> Option<&mut V> {
        self.groups.get_mut(&(key / GROUP))?.values[(key % GROUP) as usize].as_mut()
    }

    /// Adds a key that is not in the map.
    pub(crate) fn insert(&mut self, Key(key): Key, value: V) {
        let empty = || Box::new(Group { values: [const { None }; _], len: 0 });
        let group = self.groups.entry(key / GROUP).or_insert_with(empty);
        let replaced = group.values[(key % GROUP) as usize].replace(value);
        debug_assert!(replaced.is_none());
        group.len += 1;
        self.len += 1;
    }

    pub(crate) fn remove(&mut self, Key(key): Key) -> Option<V> {
        let group = self.groups.get_mut(&(key / GROUP))?;
        let value = group.values[(key % GROUP) as usize].take()?;
        group.len -= 1;
        self.len -= 1;
        if group.len == 0 {
            self.groups.remove(&(key / GROUP));
        }
        Some(value)
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// The entries from `first` on, in the order of their keys.
    pub(crate) fn iter_from(&self, first: Key) -> impl Iterator<Item = (Key, &V)> {
        let entries = self.groups.range(first.0 / GROUP..).flat_map(|(&number, group)| {
            let keys = (0..GROUP).map(move |index| Key(number * GROUP + index));
            keys.zip(&group.values).filter_map(|(key, value)| Some((key, value.as_ref()?)))
        });
        entries.skip_while(move |&(key, _)| key < first)
    }
}
