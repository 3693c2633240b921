//! Reads one request, within the limits.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt};

use crate::wire::{
    self, MAX_KEY_BYTES, MAX_REQUEST_KEYS, MAX_STORE_BYTES, MAX_VALUE_BYTES, command::*, torch_command::*,
};

pub(super) type Bytes = Vec<u8>;

pub(super) enum Request {
    Ping(u32),
    Set(Vec<(Bytes, Bytes)>),
    CompareSet { key: Bytes, expected: Bytes, desired: Bytes },
    Append(Bytes, Bytes),
    Add(Bytes, i64),
    Get(Vec<Bytes>),
    Check(Vec<Bytes>),
    Wait(Vec<Bytes>),
    Barrier(Bytes, i64),
    CancelWait,
    Delete(Bytes),
    NumKeys,
    ListKeys,
    QueuePush(Bytes, Bytes),
    QueuePop(Bytes),
    QueueLen(Bytes),
}

impl Request {
    pub(super) async fn read(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let command = stream.read_u8().await?;
        let mut fields = Fields { stream, total: 0 };
        Ok(match command {
            PING => Self::Ping(fields.stream.read_u32_le().await?),
            SET | MULTI_SET => {
                let count = if command == SET { 1 } else { fields.count().await? };
                let mut pairs = Vec::new();
                for _ in 0..count {
                    pairs.push((fields.key().await?, fields.value().await?));
                }
                Self::Set(pairs)
            }
            COMPARE_SET => Self::CompareSet {
                key: fields.key().await?,
                expected: fields.value().await?,
                desired: fields.value().await?,
            },
            APPEND => Self::Append(fields.key().await?, fields.value().await?),
            ADD => Self::Add(fields.key().await?, fields.stream.read_i64_le().await?),
            GET => Self::Get(vec![fields.key().await?]),
            MULTI_GET => Self::Get(fields.keys().await?),
            CHECK => Self::Check(fields.keys().await?),
            WAIT => Self::Wait(fields.keys().await?),
            BARRIER => Self::Barrier(fields.key().await?, fields.stream.read_i64_le().await?),
            CANCEL_WAIT => Self::CancelWait,
            DELETE => Self::Delete(fields.key().await?),
            NUM_KEYS => Self::NumKeys,
            LIST_KEYS => Self::ListKeys,
            QUEUE_PUSH => Self::QueuePush(fields.key().await?, fields.value().await?),
            QUEUE_POP => Self::QueuePop(fields.key().await?),
            QUEUE_LEN => Self::QueueLen(fields.key().await?),
            unknown => return Err(super::invalid(format!("unknown command {unknown}"))),
        })
    }
}

struct Fields<'a, R> {
    stream: &'a mut R,
    total: usize,
}

impl<R: AsyncRead + Unpin> Fields<'_, R> {
    async fn count(&mut self) -> io::Result<usize> {
        wire::within("a list of keys", self.stream.read_u64_le().await?, MAX_REQUEST_KEYS)
    }

    async fn bytes(&mut self, what: &str, limit: usize) -> io::Result<Bytes> {
        let length = wire::within(what, self.stream.read_u64_le().await?, limit)?;
        self.total = wire::within("a request", (self.total + length) as u64, MAX_STORE_BYTES)?;
        let mut bytes = vec![0; length];
        self.stream.read_exact(&mut bytes).await?;
        Ok(bytes)
    }

    async fn key(&mut self) -> io::Result<Bytes> {
        self.bytes("a key", MAX_KEY_BYTES).await
    }

    async fn value(&mut self) -> io::Result<Bytes> {
        self.bytes("a value", MAX_VALUE_BYTES).await
    }

    async fn keys(&mut self) -> io::Result<Vec<Bytes>> {
        let mut keys = Vec::new();
        for _ in 0..self.count().await? {
            keys.push(self.key().await?);
        }
        Ok(keys)
    }
}
