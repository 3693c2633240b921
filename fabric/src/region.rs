//! Borrowed memory that may alias, as the input and output of an in-place collective do.

use std::cell::Cell;
use std::marker::PhantomData;

/// A run of bytes that a collective reads or writes. It needs no alignment.
#[derive(Clone, Copy, Debug)]
pub struct Region<'a> {
    start: *mut u8,
    len: usize,
    borrow: PhantomData<&'a Cell<u8>>,
}

impl<'a> From<&'a mut [u8]> for Region<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        Self { start: bytes.as_mut_ptr(), len: bytes.len(), borrow: PhantomData }
    }
}

impl<'a> Region<'a> {
    /// No bytes.
    pub const EMPTY: Self = Self { start: std::ptr::dangling_mut(), len: 0, borrow: PhantomData };

    /// # Safety
    /// For `'a`, the bytes must be readable, writable if used as an output, and left alone by other threads.
    pub unsafe fn from_raw(start: *mut u8, len: usize) -> Self {
        if len == 0 { Self::EMPTY } else { Self { start, len, borrow: PhantomData } }
    }

    /// The number of bytes.
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The part of `offset..offset + len` that lies inside the region, which may be nothing.
    pub fn part(self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.len);
        Self { start: self.start.wrapping_add(offset), len: len.min(self.len - offset), borrow: PhantomData }
    }

    /// Cuts the region into consecutive parts of these lengths.
    pub fn split(self, lens: impl IntoIterator<Item = usize>) -> impl Iterator<Item = Self> {
        lens.into_iter().scan(0, move |offset, len| {
            *offset += len;
            Some(self.part(*offset - len, len))
        })
    }

    /// Whether the regions share a byte.
    pub fn overlaps(self, other: Region) -> bool {
        let (a, b) = (self.start as usize, other.start as usize);
        self.len > 0 && other.len > 0 && a < b + other.len && b < a + self.len
    }

    /// Whether the regions are the same bytes.
    pub fn is(self, other: Region) -> bool {
        self.start == other.start && self.len == other.len
    }

    /// Copies as many bytes of `source` as both have.
    pub fn copy_from(self, source: Region) {
        if self.start != source.start {
            // SAFETY: both are valid for the shorter length, and `copy` allows overlap.
            unsafe { std::ptr::copy(source.start, self.start, self.len.min(source.len)) }
        }
    }

    /// Copies the bytes out.
    pub fn to_vec(self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        Region::from(&mut bytes[..]).copy_from(self);
        bytes
    }

    pub(crate) fn as_ptr(self) -> *mut u8 {
        self.start
    }
}
