//! For how long this process has had a thread that waits for the device or for other ranks.

use parking_lot::Mutex;

use crate::state::clock::now_us;

struct Account {
    waiters: u32,
    since_us: u64,
    total_us: u64,
}

static ACCOUNT: Mutex<Account> = Mutex::new(Account { waiters: 0, since_us: 0, total_us: 0 });

/// Lives as long as one such wait. A tensor library makes one around each read of a result, since a rank that
/// is ahead of another has time to spare only if its host has nothing else to do.
#[must_use]
pub struct Idle(());

impl Idle {
    /// Begins the wait.
    pub fn begin() -> Self {
        let mut account = ACCOUNT.lock();
        account.waiters += 1;
        if account.waiters == 1 {
            account.since_us = now_us();
        }
        Self(())
    }
}

impl Drop for Idle {
    fn drop(&mut self) {
        let mut account = ACCOUNT.lock();
        account.waiters -= 1;
        if account.waiters == 0 {
            account.total_us += now_us().saturating_sub(account.since_us);
        }
    }
}

pub(crate) fn total_us(now_us: u64) -> u64 {
    let account = ACCOUNT.lock();
    account.total_us + if account.waiters > 0 { now_us.saturating_sub(account.since_us) } else { 0 }
}
