"""Certificates. A deployment has an authority of its own, since its nodes are not known until its jobs start."""

import datetime
import ipaddress
import os
import ssl
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from computeai_hpc.storage.deployments.folder import DeploymentFolder

_PEM = serialization.Encoding.PEM
_Key = ec.EllipticCurvePrivateKey


def _make_certificate(
    name: str, key: _Key, issuer: x509.Name | None, signer: _Key, extensions: list[x509.ExtensionType]
) -> bytes:
    """Return a certificate in PEM. Without an issuer, it is an authority that signs itself."""
    now = datetime.datetime.now(datetime.UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name[:40])])
    builder = x509.CertificateBuilder(
        issuer_name=issuer or subject,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - datetime.timedelta(days=1),
        not_valid_after=now + datetime.timedelta(days=365 if issuer else 3650),
    )
    builder = builder.add_extension(x509.BasicConstraints(ca=issuer is None, path_length=None), critical=True)
    identifiers = (
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
    )
    for extension in (*extensions, *identifiers):
        builder = builder.add_extension(extension, critical=False)
    return builder.sign(signer, hashes.SHA256()).public_bytes(_PEM)


def _write_key(path: Path) -> _Key:
    key = ec.generate_private_key(ec.SECP256R1())
    path.touch(0o600)
    path.write_bytes(key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    return key


def make_authority(folder: DeploymentFolder) -> None:
    """Write the certificate and the key of the authority that signs a deployment's certificates."""
    key = _write_key(folder.authority_key)
    only_signs_certificates = x509.KeyUsage(
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )
    folder.authority.write_bytes(_make_certificate(f"computeai {folder.id}", key, None, key, [only_signs_certificates]))


def _make_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def issue(folder: DeploymentFolder, host: str, private: Path) -> tuple[str, str]:
    """Make a certificate for this node, signed by the deployment's authority. Return its file and its key's."""
    signer = serialization.load_pem_private_key(folder.authority_key.read_bytes(), None)
    assert isinstance(signer, _Key)
    authority = x509.load_pem_x509_certificate(folder.authority.read_bytes()).subject
    hosts = dict.fromkeys([host, os.uname().nodename, "localhost", "127.0.0.1"])
    names = x509.SubjectAlternativeName(map(_make_name, hosts))
    purpose = x509.ExtendedKeyUsage([x509.oid.ExtendedKeyUsageOID.SERVER_AUTH])
    key = _write_key(private / "node.key")
    (private / "node.pem").write_bytes(_make_certificate(host, key, authority, signer, [names, purpose]))
    return str(private / "node.pem"), str(private / "node.key")


def self_signed(name: str, private: Path) -> tuple[str, str]:
    """Return the files of a certificate and its key, for a server whose only callers are told the certificate."""
    key = _write_key(private / "node.key")
    (private / "node.pem").write_bytes(_make_certificate(name, key, None, key, []))
    return str(private / "node.pem"), str(private / "node.key")


def load_context(certificate: str, key: str) -> tuple[ssl.SSLContext, str]:
    """Return a server's context, and the text of its certificate for `connect` to trust."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key, password="")
    context.set_alpn_protocols(["http/1.1", "h2"])  # In this order only gRPC, which offers nothing else, gets h2.
    chain = x509.load_pem_x509_certificates(Path(certificate).read_bytes())
    return context, chain[0].public_bytes(_PEM).decode()
