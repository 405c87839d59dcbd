//! What the sidecar and its clients must agree on: the messages, their limits, and the layout of the
//! control segment. Nothing here does I/O.
#![warn(missing_docs, unreachable_pub)]

pub mod codec;
pub mod control;
mod ids;
pub mod limits;
pub mod lookup;
pub mod messages;
mod scan;

pub use ids::{ClientId, Extent, Generation, HoldId, Key, LayoutId, Namespace, Timestamp};

/// The version of the messages. A shim works only with a sidecar that has its own.
pub const PROTOCOL_VERSION: u32 = 2;

/// Where a sidecar and its clients meet if neither is told otherwise.
pub const DEFAULT_SOCKET: &str = "/dev/shm/kvsidecar.sock";

/// No extent crosses a multiple of this, so a client can register the pool with a device in such pieces.
pub const PIECE_BYTES: u64 = 1 << 30;

/// The path in a socket setting, which is a path or an `ipc://` URL.
pub fn socket_path(setting: &str) -> Result<&str, String> {
    let path = setting.strip_prefix("ipc://").unwrap_or(setting);
    if path.contains("://") || path.is_empty() || path.starts_with(['@', '*']) || path.contains('\0') {
        return Err(format!("{setting:?} is not a socket's path or an ipc:// URL of one"));
    }
    if path.len() > limits::SOCKET_PATH_BYTES {
        let (length, most) = (path.len(), limits::SOCKET_PATH_BYTES);
        return Err(format!("the socket path {path:?} has {length} bytes, and Linux allows {most}"));
    }
    Ok(path)
}
