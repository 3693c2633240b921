//! Edits protocol buffers field by field, with no schema.
//!
//! Plugins use newer schemas than `pjrt-sys` ships, and generated code drops the fields that it does not know.
//! A [`Message`] keeps them all.

/// The largest message that is parsed: protobuf's own limit.
pub const MAX_BYTES: usize = i32::MAX as usize;

/// The bytes are not a protocol buffer, or are more than [`MAX_BYTES`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("malformed protocol buffer")]
pub struct Malformed;

#[derive(Clone, Debug, PartialEq, Eq)]
enum Field {
    Varint(u64),
    Bytes(Vec<u8>),
    Fixed(Vec<u8>),
}

/// One level of a message. Nested messages stay as bytes until they are asked for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Message(Vec<(u32, Field)>);

fn read_varint(bytes: &mut &[u8]) -> Result<u64, Malformed> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = *bytes.split_off_first().ok_or(Malformed)?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok(value);
        }
    }
    Err(Malformed)
}

fn write_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

impl Message {
    /// Parses one level of `bytes`.
    pub fn parse(mut bytes: &[u8]) -> Result<Self, Malformed> {
        if bytes.len() > MAX_BYTES {
            return Err(Malformed);
        }
        let take =
            |bytes: &mut &[u8], len: u64| bytes.split_off(..len as usize).map(Vec::from).ok_or(Malformed);
        let mut fields = Vec::new();
        while !bytes.is_empty() {
            let key = read_varint(&mut bytes)?;
            let field = match key & 7 {
                0 => Field::Varint(read_varint(&mut bytes)?),
                1 => Field::Fixed(take(&mut bytes, 8)?),
                2 => Field::Bytes(read_varint(&mut bytes).and_then(|len| take(&mut bytes, len))?),
                5 => Field::Fixed(take(&mut bytes, 4)?),
                _ => return Err(Malformed),
            };
            fields.push((u32::try_from(key >> 3).map_err(|_| Malformed)?, field));
        }
        Ok(Self(fields))
    }

    /// The wire form.
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        for (number, field) in &self.0 {
            let key = u64::from(*number) << 3;
            match field {
                Field::Varint(value) => {
                    write_varint(&mut out, key);
                    write_varint(&mut out, *value);
                }
                Field::Bytes(bytes) => {
                    write_varint(&mut out, key | 2);
                    write_varint(&mut out, bytes.len() as u64);
                    out.extend(bytes);
                }
                Field::Fixed(bytes) => {
                    write_varint(&mut out, key | if bytes.len() == 8 { 1 } else { 5 });
                    out.extend(bytes);
                }
            }
        }
        out
    }

    fn fields(&self, number: u32) -> impl DoubleEndedIterator<Item = &Field> {
        self.0.iter().filter(move |(n, _)| *n == number).map(|(_, field)| field)
    }

    fn byte_fields(&self, number: u32) -> impl DoubleEndedIterator<Item = &[u8]> {
        self.fields(number)
            .filter_map(|field| if let Field::Bytes(bytes) = field { Some(&bytes[..]) } else { None })
    }

    /// An integer, enum or bool; 0 when absent.
    pub fn int(&self, number: u32) -> u64 {
        if let Some(Field::Varint(value)) = self.fields(number).next_back() { *value } else { 0 }
    }

    /// A repeated integer, packed or not.
    pub fn ints(&self, number: u32) -> Result<Vec<u64>, Malformed> {
        let mut values = Vec::new();
        for field in self.fields(number) {
            match field {
                Field::Varint(value) => values.push(*value),
                Field::Bytes(packed) => {
                    let mut packed = &packed[..];
                    while !packed.is_empty() {
                        values.push(read_varint(&mut packed)?);
                    }
                }
                Field::Fixed(_) => return Err(Malformed),
            }
        }
        Ok(values)
    }

    /// A string or bytes; empty when absent.
    pub fn bytes(&self, number: u32) -> &[u8] {
        self.byte_fields(number).next_back().unwrap_or_default()
    }

    /// A string; empty when absent or not UTF-8.
    pub fn text(&self, number: u32) -> &str {
        str::from_utf8(self.bytes(number)).unwrap_or_default()
    }

    /// A nested message; empty when absent.
    pub fn message(&self, number: u32) -> Result<Message, Malformed> {
        Self::parse(self.bytes(number))
    }

    /// A repeated message.
    pub fn messages(&self, number: u32) -> Result<Vec<Message>, Malformed> {
        self.byte_fields(number).map(Self::parse).collect()
    }

    /// Removes every value of these fields.
    pub fn clear(&mut self, numbers: &[u32]) -> &mut Self {
        self.0.retain(|(number, _)| !numbers.contains(number));
        self
    }

    /// Replaces a single or repeated integer.
    pub fn set_ints(&mut self, number: u32, values: impl IntoIterator<Item = u64>) -> &mut Self {
        self.clear(&[number]).0.extend(values.into_iter().map(|value| (number, Field::Varint(value))));
        self
    }

    /// Replaces an integer, enum or bool.
    pub fn set_int(&mut self, number: u32, value: u64) -> &mut Self {
        self.set_ints(number, [value])
    }

    /// Replaces a string or bytes.
    pub fn set_bytes(&mut self, number: u32, bytes: impl Into<Vec<u8>>) -> &mut Self {
        self.clear(&[number]).0.push((number, Field::Bytes(bytes.into())));
        self
    }

    /// Appends to a repeated message.
    pub fn push(&mut self, number: u32, message: &Message) -> &mut Self {
        self.0.push((number, Field::Bytes(message.encode())));
        self
    }

    /// Replaces a single or repeated message.
    pub fn set_messages<'a>(&mut self, number: u32, all: impl IntoIterator<Item = &'a Message>) -> &mut Self {
        all.into_iter().fold(self.clear(&[number]), |this, message| this.push(number, message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_keeps_the_fields_around_it() {
        // Field 1 = 300, field 2 = packed [1, 128], field 1000 = a 32-bit value.
        let bytes = [0x08, 0xac, 0x02, 0x12, 3, 1, 0x80, 1, 0xc5, 0x3e, 1, 2, 3, 4];
        let mut message = Message::parse(&bytes).unwrap();
        assert_eq!((message.int(1), message.ints(2).unwrap()), (300, vec![1, 128]));
        assert_eq!(message.encode(), bytes);
        assert_eq!(message.set_int(1, 5).encode(), [&bytes[3..], &[0x08, 5]].concat());
    }

    #[test]
    fn cut_or_invalid_bytes_are_refused() {
        for bytes in [&[0x08][..], &[0x12, 5, 1], &[0x0b], &[0xff; 11], &[0x12, 0xff, 0xff, 0xff, 0xff, 0x7f]]
        {
            assert_eq!(Message::parse(bytes), Err(Malformed), "{bytes:?}");
        }
    }
}
