//! Gives rustls the curve P-521, which Go has and ring lacks. The crate `p521` does the arithmetic.

use std::sync::LazyLock;

use p521::PublicKey;
use p521::ecdh::EphemeralSecret;
use p521::ecdsa::signature::hazmat::PrehashVerifier;
use p521::ecdsa::{Signature, VerifyingKey};
use p521::elliptic_curve::Generate;
use p521::elliptic_curve::sec1::ToSec1Point;
use ring::digest::{self, SHA256, SHA384, SHA512, SHA512_OUTPUT_LEN};
use rustls::crypto::{
    ActiveKeyExchange, CryptoProvider, SharedSecret, SupportedKxGroup, WebPkiSupportedAlgorithms,
};
use rustls::pki_types::{
    AlgorithmIdentifier, InvalidSignature, SignatureVerificationAlgorithm, alg_id,
};
use rustls::{Error, NamedGroup, PeerMisbehaved, SignatureScheme};

/// A handshake uses the first. A certificate may have been signed with any.
static SIGNATURES: [&dyn SignatureVerificationAlgorithm; 3] = [
    &Ecdsa(&SHA512, alg_id::ECDSA_SHA512),
    &Ecdsa(&SHA384, alg_id::ECDSA_SHA384),
    &Ecdsa(&SHA256, alg_id::ECDSA_SHA256),
];

/// Those of ring, and ours.
pub(super) static ALGORITHMS: LazyLock<WebPkiSupportedAlgorithms> = LazyLock::new(|| {
    let WebPkiSupportedAlgorithms { all, mapping } = of_ring().signature_verification_algorithms;
    // In TLS 1.2 a scheme names only the hash, so a P-521 key may come with each. TLS 1.3 takes the first.
    let extend = |&(scheme, theirs): &(_, &'static [_])| {
        let ours = match scheme {
            SignatureScheme::ECDSA_NISTP384_SHA384 => &SIGNATURES[1..2],
            SignatureScheme::ECDSA_NISTP256_SHA256 => &SIGNATURES[2..],
            _ => &[],
        };
        (scheme, &*[theirs, ours].concat().leak())
    };
    let own = (SignatureScheme::ECDSA_NISTP521_SHA512, &SIGNATURES[..1]);
    WebPkiSupportedAlgorithms {
        all: [all, &SIGNATURES].concat().leak(),
        mapping: Vec::from_iter(mapping.iter().map(extend).chain([own])).leak(),
    }
});

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but needs no large C library beside it"
)]
fn of_ring() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// Under TLS 1.2, a server uses its P-521 key only if we also offer that curve for the key exchange.
pub(crate) fn crypto() -> CryptoProvider {
    let mut provider =
        CryptoProvider { signature_verification_algorithms: *ALGORITHMS, ..of_ring() };
    provider.kx_groups.push(&Group);
    provider
}

#[derive(Debug)]
struct Ecdsa(&'static digest::Algorithm, AlgorithmIdentifier);

impl SignatureVerificationAlgorithm for Ecdsa {
    fn verify_signature(
        &self,
        key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        // The crate refuses a short hash. Zeros in front leave its value as it is.
        let hash = digest::digest(self.0, message);
        let hash = [&[0; SHA512_OUTPUT_LEN][hash.as_ref().len()..], hash.as_ref()].concat();
        let verify =
            |key: VerifyingKey| key.verify_prehash(&hash, &Signature::from_der(signature)?);
        VerifyingKey::from_sec1_bytes(key).and_then(verify).map_err(|_| InvalidSignature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        alg_id::ECDSA_P521
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.1
    }
}

#[derive(Debug)]
struct Group;

impl SupportedKxGroup for Group {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, Error> {
        let secret = EphemeralSecret::try_generate().map_err(|_| Error::FailedToGetRandomBytes)?;
        let share = secret.public_key().to_sec1_point(false).to_bytes();
        Ok(Box::new(Exchange { secret, share }))
    }

    fn name(&self) -> NamedGroup {
        NamedGroup::secp521r1
    }
}

struct Exchange {
    secret: EphemeralSecret,
    share: Box<[u8]>,
}

impl ActiveKeyExchange for Exchange {
    fn complete(self: Box<Self>, theirs: &[u8]) -> Result<SharedSecret, Error> {
        let theirs =
            PublicKey::from_sec1_bytes(theirs).map_err(|_| PeerMisbehaved::InvalidKeyShare)?;
        Ok(self.secret.diffie_hellman(&theirs).raw_secret_bytes().as_slice().into())
    }

    fn pub_key(&self) -> &[u8] {
        &self.share
    }

    fn group(&self) -> NamedGroup {
        NamedGroup::secp521r1
    }
}
