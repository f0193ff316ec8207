//! The same client for programs that have no async runtime.

use std::sync::Arc;

use tokio::runtime::{Builder, Runtime};

use crate::{Answer, Error, Function, Options, Request, Url};

/// A connection to one namespace, whose calls block. Clones share it, and many threads may call
/// it at once. It must not be called from inside an async runtime.
///
/// A caller does its own I/O, so a call costs no switch between threads. One background thread
/// sends the Keep Alives.
#[derive(Clone, Debug)]
pub struct Namespace {
    inner: crate::Namespace,
    runtimes: Arc<Runtimes>,
}

/// The one that callers drive, and the one in the background.
#[derive(Debug)]
struct Runtimes(Vec<Runtime>);

impl Drop for Runtimes {
    fn drop(&mut self) {
        self.0.drain(..).for_each(Runtime::shutdown_background);
    }
}

impl Namespace {
    /// See [`crate::Namespace::connect`].
    pub fn connect(url: &Url, options: &Options) -> Result<Self, Error> {
        let build = |builder: &mut Builder| {
            builder.enable_all().build().map_err(|cause| Error::Unreachable {
                address: url.authority(),
                cause: Arc::new(cause),
            })
        };
        let io = build(&mut Builder::new_current_thread())?;
        let admin = build(Builder::new_multi_thread().worker_threads(1).thread_name("downstack"))?;
        let inner =
            io.block_on(crate::Namespace::connect_on(url, options, admin.handle().clone()))?;
        Ok(Self { inner, runtimes: Arc::new(Runtimes(vec![io, admin])) })
    }

    /// The async namespace beneath: for its size and other facts, and for [`Namespace::block_on`].
    pub fn as_async(&self) -> &crate::Namespace {
        &self.inner
    }

    /// Runs any future that uses [`Namespace::as_async`], such as many reads at once.
    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        self.runtimes.0[0].block_on(future)
    }

    /// See [`crate::Namespace::read`].
    pub fn read(&self, offset: u64, len: usize) -> Result<Vec<u8>, Error> {
        self.block_on(self.inner.read(offset, len))
    }

    /// See [`crate::Namespace::write`].
    pub fn write(&self, offset: u64, data: &[u8]) -> Result<(), Error> {
        self.block_on(self.inner.write(offset, data))
    }

    /// See [`crate::Namespace::flush`].
    pub fn flush(&self) -> Result<(), Error> {
        self.block_on(self.inner.flush())
    }

    /// See [`crate::Namespace::load`].
    pub fn load(&self, function: &Function) -> Result<(), Error> {
        self.block_on(self.inner.load(function))
    }

    /// See [`crate::Namespace::run`].
    pub fn run(&self, function: &Function, request: Request<'_>) -> Result<Answer, Error> {
        self.block_on(self.inner.run(function, request))
    }
}
