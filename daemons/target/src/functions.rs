//! Compiles the objects that hosts send, away from the workers and the admin queues.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Instant;

use downstack_policy::abi::ENTRY_SYMBOL;
use downstack_sandbox::{Code, LoadError, Program};
use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;

use crate::limits::{COMPILERS_MAX, FUNCTIONS_MAX, LOAD_TIME_MAX};

#[derive(Debug)]
pub(crate) struct Function {
    /// The SHA-256 of its object.
    pub(crate) name: [u8; 32],
    pub(crate) program: Program,
}

/// Every function that some controller has. Those that send the same object share its code.
#[derive(Debug)]
pub(crate) struct Functions {
    compiled: Mutex<HashMap<[u8; 32], Weak<Function>>>,
    compilers: Arc<Semaphore>,
}

impl Default for Functions {
    fn default() -> Self {
        Self { compiled: Mutex::default(), compilers: Arc::new(Semaphore::new(COMPILERS_MAX)) }
    }
}

impl Functions {
    /// The error is for the host to read.
    pub(crate) async fn load(&self, object: Vec<u8>) -> Result<Arc<Function>, String> {
        let deadline = Instant::now() + LOAD_TIME_MAX;
        let loaded = tokio::time::timeout_at(deadline.into(), self.load_by(object, deadline)).await;
        loaded.unwrap_or_else(|_| Err(LoadError::Deadline.to_string()))
    }

    async fn load_by(&self, object: Vec<u8>, deadline: Instant) -> Result<Arc<Function>, String> {
        // Linking is quick, so a bad object is refused without waiting for a compiler.
        let (name, code) = off_thread(move || {
            Ok((Sha256::digest(&object).into(), Code::link(&object, ENTRY_SYMBOL)?))
        })
        .await?;
        if let Some(known) = self.find(name)? {
            return Ok(known);
        }
        let compiler = Arc::clone(&self.compilers).acquire_owned().await;
        let program = off_thread(move || {
            // The permit goes with the thread, which a timeout does not stop.
            let _compiler = compiler;
            code.compile(deadline)
        });
        let function = Arc::new(Function { name, program: program.await? });
        let function = self.find(name)?.unwrap_or(function);
        self.compiled.lock().insert(name, Arc::downgrade(&function));
        Ok(function)
    }

    /// The function of that name, or `None` if there is room for it.
    fn find(&self, name: [u8; 32]) -> Result<Option<Arc<Function>>, String> {
        let mut compiled = self.compiled.lock();
        compiled.retain(|_, function| function.strong_count() > 0);
        match compiled.get(&name).and_then(Weak::upgrade) {
            None if compiled.len() >= FUNCTIONS_MAX => {
                Err(format!("the target has its limit of {FUNCTIONS_MAX} functions"))
            }
            found => Ok(found),
        }
    }
}

/// A panic in the compiler costs only this load.
async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, LoadError> + Send + 'static,
) -> Result<T, String> {
    let result = tokio::task::spawn_blocking(work).await;
    result.map_err(|_| "the compiler failed on this object")?.map_err(|error| error.to_string())
}
