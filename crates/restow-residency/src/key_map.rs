//! A map from keys that grows a small part at a time, so that no call rehashes a million entries.

use hashbrown::HashMap;

use crate::allocation::Key;

const SHARDS: usize = 32;

#[derive(Debug)]
pub(crate) struct KeyMap<V>([HashMap<Key, V>; SHARDS]);

impl<V> Default for KeyMap<V> {
    fn default() -> Self {
        Self(Default::default())
    }
}

/// The top bits of a Fibonacci hash, which spread keys of any stride.
fn shard(key: Key) -> usize {
    (key.0.wrapping_mul(0x9e37_79b9) >> (u32::BITS - SHARDS.ilog2())) as usize
}

impl<V> KeyMap<V> {
    pub(crate) fn get(&self, key: Key) -> Option<&V> {
        self.0[shard(key)].get(&key)
    }

    pub(crate) fn get_mut(&mut self, key: Key) -> Option<&mut V> {
        self.0[shard(key)].get_mut(&key)
    }

    pub(crate) fn insert(&mut self, key: Key, value: V) -> Option<V> {
        self.0[shard(key)].insert(key, value)
    }

    pub(crate) fn remove(&mut self, key: Key) -> Option<V> {
        self.0[shard(key)].remove(&key)
    }

    pub(crate) fn len(&self) -> usize {
        self.0.iter().map(HashMap::len).sum()
    }

    /// The entries, in no set order.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&Key, &V)> {
        self.0.iter().flatten()
    }
}
