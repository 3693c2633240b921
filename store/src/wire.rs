//! The protocol's constants. A request is a command byte and its fields. Numbers are little-endian, and
//! keys and values follow their length as a `u64`.

/// The longest key, as in torch's server.
pub const MAX_KEY_BYTES: usize = 8 << 10;
/// The longest value that can be sent, as in torch's server. Appending can make a longer one.
pub const MAX_VALUE_BYTES: usize = 8 << 20;

/// The most keys in one request.
pub(crate) const MAX_REQUEST_KEYS: usize = 128 << 10;

/// The most bytes of keys and values in the store, in one request, or in its answer.
#[cfg(feature = "server")]
pub(crate) const MAX_STORE_BYTES: usize = 2 << 30;

/// A connection opens with `VALIDATE` and this number.
pub(crate) const MAGIC: u32 = 0x3C85_F7CE;

/// The answer to `CHECK` when every key exists, and to `WAIT` and `BARRIER` when they are over.
pub(crate) const READY: u8 = 0;
/// The answer to `CANCEL_WAIT`. A wait that ended just before it has been answered too.
pub(crate) const WAIT_CANCELED: u8 = 1;

pub(crate) mod command {
    pub(crate) const VALIDATE: u8 = 0;
    pub(crate) const SET: u8 = 1;
    pub(crate) const GET: u8 = 3;
    pub(crate) const ADD: u8 = 4;
    pub(crate) const CHECK: u8 = 5;
    pub(crate) const WAIT: u8 = 6;
    pub(crate) const APPEND: u8 = 9;
    pub(crate) const MULTI_GET: u8 = 10;
    pub(crate) const CANCEL_WAIT: u8 = 12;
    pub(crate) const PING: u8 = 13;
}

/// The commands that only torch's client sends.
#[cfg(feature = "server")]
pub(crate) mod torch_command {
    pub(crate) const COMPARE_SET: u8 = 2;
    pub(crate) const NUM_KEYS: u8 = 7;
    pub(crate) const DELETE: u8 = 8;
    pub(crate) const MULTI_SET: u8 = 11;
    pub(crate) const QUEUE_PUSH: u8 = 14;
    pub(crate) const QUEUE_POP: u8 = 15;
    pub(crate) const QUEUE_LEN: u8 = 16;
    pub(crate) const LIST_KEYS: u8 = 17;
    pub(crate) const BARRIER: u8 = 18;
}

pub(crate) fn put_bytes(message: &mut Vec<u8>, bytes: &[u8]) {
    message.extend((bytes.len() as u64).to_le_bytes());
    message.extend(bytes);
}

/// `length` as a `usize`, or an error if it is over `limit`.
pub(crate) fn within(what: &str, length: u64, limit: usize) -> std::io::Result<usize> {
    usize::try_from(length).ok().filter(|&length| length <= limit).ok_or_else(|| {
        let message = format!("{what} of size {length} is over the store's limit of {limit}");
        std::io::Error::new(std::io::ErrorKind::InvalidData, message)
    })
}
