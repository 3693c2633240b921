//! The compile handshake: ranks compare a graph's fingerprint before they fuse its collectives.
//!
//! A [`Listing`] describes a graph line by line and gives its fingerprint, which a rank puts in its offer to
//! the control plane. If the ranks' graphs differ, each rank answers questions from its
//! [`Listings`], so that the others can find the first line that differs without fetching the whole graph.
//!
//! ```
//! use tpu_dist_compile_handshake::{Listing, Listings};
//!
//! let ours = Listing::new(vec!["input 0: f32[4, 4]".into(), "all_reduce sum".into()]);
//! let theirs = Listing::new(vec!["input 0: f32[4, 4]".into(), "all_reduce max".into()]);
//! assert_ne!(ours.fingerprint(), theirs.fingerprint());
//!
//! let other_rank = Listings::default();
//! other_rank.keep(theirs.fingerprint(), &theirs);
//! let index = ours.first_difference(|from| other_rank.hashes(&theirs.fingerprint(), from)).unwrap();
//! assert_eq!(other_rank.line(&theirs.fingerprint(), index).unwrap(), "all_reduce max");
//! ```

mod listing;

pub use listing::{Listing, Listings};
