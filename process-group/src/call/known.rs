//! The calls that a communicator has checked before. A repeated call finds its checks done and its packing made.

use std::num::NonZeroUsize;
use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;
use tpu_dist_collectives::GroupRank;

use crate::call::{Call, Checked, Tensors, digest};
use crate::error::Result;

const MOST_CALLS: usize = 1024;
/// A call has a count for each member's part, so a large group keeps fewer. This many are about 16 MiB.
const MOST_PARTS: usize = 1 << 20;

pub(crate) struct KnownCalls {
    me: GroupRank,
    size: usize,
    calls: Mutex<Kept>,
}

struct Kept {
    by_digest: LruCache<u128, Arc<Checked>>,
    parts: usize,
}

impl KnownCalls {
    /// For member `me` of `size`.
    pub fn new(me: GroupRank, size: usize) -> Self {
        let by_digest = LruCache::sparse(NonZeroUsize::new(MOST_CALLS).expect("it is not zero"));
        Self { me, size, calls: Mutex::new(Kept { by_digest, parts: 0 }) }
    }

    /// As [`Checked::new`].
    pub fn check(&self, call: Call, on_device: bool) -> Result<Arc<Checked>> {
        // Split sizes seldom come twice, and would push the other calls out.
        let is_split = |tensors: &Tensors| matches!(tensors, Tensors::Split(..));
        if call.items.iter().any(|item| is_split(&item.input) || is_split(&item.output)) {
            return Checked::new(call, self.me, self.size, on_device).map(Arc::new);
        }
        let Call { kind, items, factor, timeout, site } = &call;
        let key = digest((kind, items, factor.to_bits(), timeout, site, on_device));
        let mut kept = self.calls.lock();
        if let Some(checked) = kept.by_digest.get(&key) {
            return Ok(checked.clone());
        }
        let checked = Arc::new(Checked::new(call, self.me, self.size, on_device)?);
        kept.parts += checked.parts();
        kept.parts -= kept.by_digest.push(key, checked.clone()).map_or(0, |(_, oldest)| oldest.parts());
        while kept.parts > MOST_PARTS
            && let Some((_, oldest)) = kept.by_digest.pop_lru()
        {
            kept.parts -= oldest.parts();
        }
        Ok(checked)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tpu_dist_collectives::{DType, ReduceOp};

    use super::*;
    use crate::call::{Item, Kind};

    #[test]
    fn only_the_very_same_call_is_found_again() {
        let known = KnownCalls::new(GroupRank(0), 2);
        let call = Call::all_reduce(DType::F32, &[2, 3], ReduceOp::PremulSum);
        let first = known.check(call.clone(), true).unwrap();
        let like = |other: Call| Call { site: call.site.clone(), ..other };
        for (other, on_device) in [
            (call.clone(), false),
            (Call { factor: 0.5, ..call.clone() }, true),
            (Call { timeout: Some(Duration::from_secs(1)), ..call.clone() }, true),
            (Call { site: "other.py:1".into(), ..call.clone() }, true),
            (like(Call::all_reduce(DType::F32, &[3, 2], ReduceOp::PremulSum)), true),
            (like(Call::all_reduce(DType::F64, &[2, 3], ReduceOp::PremulSum)), true),
            (like(Call::all_reduce(DType::F32, &[2, 3], ReduceOp::Max)), true),
        ] {
            assert!(!Arc::ptr_eq(&first, &known.check(other.clone(), on_device).unwrap()), "{other:?}");
        }
        assert!(Arc::ptr_eq(&first, &known.check(call, true).unwrap()));
    }

    #[test]
    fn new_shapes_for_ever_take_bounded_memory() {
        for (size, most) in [(2, MOST_CALLS), (8192, MOST_PARTS / 8193)] {
            let known = KnownCalls::new(GroupRank(0), size);
            for length in 1..2000 {
                let [input, output] = [length, length * size].map(|length| Tensors::One(vec![length]));
                let item = Item { dtype: DType::F32, input, output };
                known.check(Call::new(Kind::AllGather, vec![item]), true).unwrap();
            }
            assert_eq!(known.calls.lock().by_digest.len(), most);
        }
    }
}
