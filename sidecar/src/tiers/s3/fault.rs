//! object_store's errors as faults. Of a server's answer only the status and the code are kept: the rest can
//! repeat the request, with its key's name and its session token.

use std::error::Error;

use crate::core::Fault;
use crate::tiers::tls;

pub(super) struct Answer {
    pub status: u16,
    /// Such as `NoSuchKey`. It is empty if the server gave none.
    pub code: String,
}

/// object_store keeps the type that holds these private, so they are read from its text.
pub(super) fn answer(error: &object_store::Error) -> Option<Answer> {
    let text = error.to_string();
    let (_, rest) = text.split_once("status code: ")?;
    let code = rest.split_once("<Code>").map_or("", |(_, code)| code);
    let code = code.chars().take_while(char::is_ascii_alphanumeric).take(64).collect();
    Some(Answer { status: rest.get(..3)?.parse().ok()?, code })
}

pub(super) fn of(error: &object_store::Error) -> Fault {
    let Some(Answer { status, code }) = answer(error) else {
        let causes = std::iter::successors(Some(error as &dyn Error), |&error| error.source());
        let cause = causes.last().map(ToString::to_string).unwrap_or_default();
        let cause: String = cause.chars().take_while(|&letter| letter != '<').take(200).collect();
        return Fault::Unreachable(tls::advice(&cause).unwrap_or(cause));
    };
    let is_from_sts = error.to_string().contains("AssumeRoleWithWebIdentity") || code.contains("Identity");
    let hint = match (status, code.as_str()) {
        (400..500, _) if is_from_sts => {
            ": STS refused the web identity, so check that the role's trust policy names this service account"
        }
        (_, "NoSuchBucket") => ": create the bucket",
        (_, "InvalidAccessKeyId" | "SignatureDoesNotMatch" | "InvalidToken" | "ExpiredToken") => {
            ": check the credentials"
        }
        (_, "RequestTimeTooSkewed") => ": check this machine's clock",
        (_, "AuthorizationHeaderMalformed") => ": check the region",
        (401 | 403, _) => ": the credentials must allow s3:GetObject, PutObject, DeleteObject and ListBucket",
        _ => "",
    };
    let text = format!("{}{hint}", format!("it answered {status} {code}").trim_end());
    // A 503 with no code is a load balancer's, which has no server behind it.
    if status == 429 || status == 503 && !code.is_empty() {
        Fault::Throttled(text)
    } else if matches!(status, 408 | 500 | 502..=504) {
        Fault::Unreachable(text)
    } else {
        Fault::Refused(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_of_an_answer_is_shown_but_its_status_and_code() {
        let source = "Server returned non-2xx status code: 403 Forbidden: <Error><Code>SignatureDoesNotMatch</Code>\
                      <CanonicalRequest>x-amz-security-token:hush</CanonicalRequest></Error>";
        let fault = of(&object_store::Error::Generic { store: "S3", source: source.into() });
        assert_eq!(fault.to_string(), "it answered 403 SignatureDoesNotMatch: check the credentials");
    }
}
