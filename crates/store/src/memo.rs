//! A bounded memory of what was decoded lately.

use std::collections::HashMap;
use std::hash::Hash;

use parking_lot::Mutex;

/// Keeps two generations, and drops the older when the newer is full. That is close enough to
/// least-recently-used, at no cost for a hit.
pub struct Memo<K, V> {
    generation_weight: usize,
    state: Mutex<State<K, V>>,
}

struct State<K, V> {
    new: HashMap<K, (V, usize)>,
    old: HashMap<K, (V, usize)>,
    new_weight: usize,
}

impl<K: Hash + Eq + Clone, V: Clone> Memo<K, V> {
    pub fn new(weight: usize) -> Self {
        let state = State { new: HashMap::new(), old: HashMap::new(), new_weight: 0 };
        Self { generation_weight: weight / 2, state: Mutex::new(state) }
    }

    pub fn get(&self, key: &K) -> Option<V> {
        let mut state = self.state.lock();
        if let Some((value, _)) = state.new.get(key) {
            return Some(value.clone());
        }
        let (value, weight) = state.old.remove(key)?;
        drop(state);
        self.insert(key.clone(), value.clone(), weight);
        Some(value)
    }

    pub fn insert(&self, key: K, value: V, weight: usize) {
        let mut state = self.state.lock();
        if state.new_weight + weight > self.generation_weight {
            state.old = std::mem::take(&mut state.new);
            state.new_weight = 0;
        }
        state.new_weight += weight;
        state.new.insert(key, (value, weight));
    }
}
