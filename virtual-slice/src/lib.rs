//! virtual-slice
