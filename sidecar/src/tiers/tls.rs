//! The cryptography that rustls uses, and what to do about a server's certificate that it refuses.

use tokio_rustls::rustls::crypto;

/// Call it before making an HTTP client.
pub(crate) fn install_tls_provider() {
    // It fails only if there is one already.
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but is far quicker to build")]
    let _ = crypto::ring::default_provider().install_default();
}

/// `None` unless the error says that no `ca_file` can make the certificate acceptable.
pub(super) fn advice(error: &str) -> Option<String> {
    let fault = if error.contains("CaUsedAsEndEntity") {
        "is an authority's"
    } else if error.contains("UnsupportedCertVersion") {
        "is of X.509 version 1"
    } else if error.contains("not valid for any names") {
        "has no subjectAltName"
    } else {
        return None;
    };
    Some(format!(
        "the server's certificate {fault}: make one with `openssl req -x509 -addext basicConstraints=critical,CA:FALSE \
         -addext subjectAltName=DNS:HOST`, and give that to the server and as ca_file"
    ))
}
