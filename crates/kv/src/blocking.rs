//! The store for programs that have no async runtime. To load one, give [`crate::Table::load`] to
//! [`Namespace::block_on`].

use downstack_client::Place;
use downstack_client::blocking::Namespace;

use crate::{Error, Info};

/// A [`crate::Store`] whose calls block. Many threads may call it at once.
#[derive(Clone, Debug)]
pub struct Store {
    inner: crate::Store,
    disk: Namespace,
}

impl Store {
    /// See [`crate::Store::open`].
    pub fn open(disk: Namespace) -> Result<Self, Error> {
        Ok(Self { inner: disk.block_on(crate::Store::open(disk.as_async().clone()))?, disk })
    }

    /// See [`crate::Store::with_place`].
    pub fn with_place(&self, place: Place) -> Self {
        Self { inner: self.inner.with_place(place), disk: self.disk.clone() }
    }

    /// See [`crate::Store::info`].
    pub fn info(&self) -> Info {
        self.inner.info()
    }

    /// See [`crate::Store::get`].
    pub fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>, Error> {
        self.disk.block_on(self.inner.get(key))
    }
}
