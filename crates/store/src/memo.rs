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

    pub fn retain(&self, keep: impl Fn(&K) -> bool) {
        let State { new, old, new_weight } = &mut *self.state.lock();
        for generation in [&mut *new, old] {
            generation.retain(|key, _| keep(key));
            generation.shrink_to_fit();
        }
        *new_weight = new.values().map(|(_, weight)| weight).sum();
    }

    pub fn remove(&self, key: &K) {
        let mut state = self.state.lock();
        state.old.remove(key);
        state.new_weight -= state.new.remove(key).map_or(0, |(_, weight)| weight);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_forgotten_makes_room_in_both_generations() {
        let memo = Memo::new(6);
        (0..6).for_each(|key| memo.insert(key, (), 1));
        memo.retain(|key| ![0, 3].contains(key));
        [1, 4].iter().for_each(|key| memo.remove(key));
        (6..8).for_each(|key| memo.insert(key, (), 1));
        assert_eq!((0..8).filter(|key| memo.get(key).is_some()).collect::<Vec<_>>(), [2, 5, 6, 7]);
    }
}
