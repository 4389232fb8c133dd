//! Against `blocks.gguf`, which the `gguf` Python package wrote.

use std::fs;
use std::path::Path;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tempfile::NamedTempFile;

use super::*;
use crate::support::Refusal;

const BLOCKS: &str = "tests/fixtures/blocks.gguf";

fn blocks() -> Gguf {
    Gguf::open(Path::new(BLOCKS)).unwrap()
}

#[test]
fn every_type_decodes_as_in_the_gguf_package() {
    let (file, mut kinds) = (blocks(), Vec::new());
    for name in file.tensor_names().filter_map(|name| name.strip_suffix(".decoded")) {
        let (tensor, expected) = (file.tensor(name).unwrap(), file.tensor(&format!("{name}.decoded")).unwrap());
        assert!(name.starts_with(&format!("{:?}.", tensor.kind)));
        assert_eq!((tensor.rows, tensor.columns), (2, 512));
        assert_eq!(bytemuck::cast_slice::<f32, u8>(&tensor.to_f32()), expected.bytes(), "{name}");
        kinds.push(tensor.kind);
    }
    assert!(TensorType::ALL.iter().all(|kind| kinds.contains(kind)));
}

#[test]
fn encoding_gives_the_bytes_of_the_gguf_package() {
    let file = blocks();
    let values = file.tensor("values").unwrap();
    assert_eq!((values.rows, values.columns), (8, 128), "three dimensions fold into two");
    for kind in [TensorType::F32, TensorType::F16, TensorType::BF16, TensorType::Q8_0] {
        assert_eq!(
            kind.encode(&values.to_f32()),
            file.tensor(&format!("{kind:?}.values")).unwrap().bytes(),
            "{kind:?}"
        );
    }
}

#[test]
fn a_narrowed_tensor_stays_near_its_values_however_it_is_read() {
    let (rng, columns, rows) = (&mut StdRng::seed_from_u64(1), 512, 300);
    // The rows differ in size, and the first is all zeros.
    let values = Vec::from_iter((0..rows * columns).map(|at| rng.random_range(-0.1..0.1) * (at / columns % 50) as f32));
    let kinds = [TensorType::F32, TensorType::F16, TensorType::BF16, TensorType::Q8_0];
    // Sixteen even levels leave uniform values an error of a fifteenth of their size, and eight of about a seventh.
    let ways = [(TensorType::Q4_K, 14.0_f32), (TensorType::Q3_K, 6.0)];
    for (kind, (narrow, ratio)) in kinds.into_iter().flat_map(|kind| ways.map(|way| (kind, way))) {
        let wide = Tensor::from_bytes("wide", kind, columns, kind.encode(&values));
        let narrowed = if narrow == TensorType::Q4_K { wide.narrowed() } else { wide.coarsened().unwrap() };
        assert_eq!(narrowed.kind, narrow);
        let mut bytes = vec![0; narrowed.byte_count()];
        narrowed.read_into(0, &mut bytes).unwrap();
        let rounded = Tensor::from_bytes("narrow", narrow, columns, bytes.clone()).to_f32();
        assert_eq!(narrowed.to_f32(), rounded);
        for (wide, narrow) in values.chunks(columns).zip(rounded.chunks(columns)) {
            let squares: f32 = wide.iter().map(|value| value * value).sum();
            let errors: f32 = wide.iter().zip(narrow).map(|(a, b)| (a - b).powi(2)).sum();
            assert!(errors <= squares / ratio.powi(2), "{kind:?}: {errors} of {squares}");
        }
        for _ in 0..20 {
            let (row, mut decoded) = (rng.random_range(0..rows), vec![0.0; columns]);
            narrowed.decode_row(row, &mut decoded);
            assert_eq!(decoded, rounded[row * columns..][..columns]);
            let rest = narrowed.slice_rows(row..rows);
            let at = rng.random_range(0..rest.byte_count());
            let mut piece = vec![0; rng.random_range(0..=rest.byte_count() - at)];
            rest.read_into(at, &mut piece).unwrap();
            assert_eq!(piece, bytes[row * rest.row_bytes() + at..][..piece.len()]);
        }
    }
    let ragged = Tensor::from_bytes("ragged", TensorType::F32, 96, vec![0; 4 * 96]);
    assert_eq!(ragged.narrowed().kind, TensorType::F32);
    assert_eq!(blocks().tensor("Q6_K.random").unwrap().narrowed().kind, TensorType::Q6_K);
    assert!(ragged.coarsened().is_none() && blocks().tensor("Q4_1.random").unwrap().coarsened().is_none());
}

#[test]
fn numbers_of_any_width_are_read() {
    let file = blocks();
    for bits in [8, 16, 32, 64] {
        assert_eq!(file.require::<u32>(&format!("UINT{bits}")).unwrap(), 200);
        assert_eq!(file.require::<i32>(&format!("INT{bits}")).unwrap(), -100);
        assert_eq!(file.require::<Vec<usize>>(&format!("UINT{bits}.array")).unwrap(), [200, 1]);
        assert_eq!(file.require::<Vec<i64>>(&format!("INT{bits}.array")).unwrap(), [-100, 1]);
    }
    for bits in [32, 64] {
        assert_eq!(file.require::<f32>(&format!("FLOAT{bits}")).unwrap(), 0.25);
        assert_eq!(file.require::<Vec<f32>>(&format!("FLOAT{bits}.array")).unwrap(), [0.25, 1.0]);
    }
    assert_eq!(file.require::<Vec<bool>>("BOOL.array").unwrap(), [true, false]);
    assert_eq!(file.require::<Vec<&str>>("STRING.array").unwrap(), ["größe", "", "x"]);
    assert_eq!(file.get::<u32>("absent").unwrap(), None);
}

#[test]
fn a_value_of_the_wrong_type_is_refused_by_its_key() {
    let file = blocks();
    for key in ["INT8", "FLOAT32", "UINT8.array", "general.architecture", "absent"] {
        let refusal = file.require::<usize>(key).unwrap_err().downcast::<Refusal>().unwrap().to_string();
        assert!(refusal.contains(key) && refusal.contains(BLOCKS), "{refusal}");
    }
}

#[test]
fn what_is_written_is_read_back() {
    let metadata = [
        ("general.architecture", Value::Text("test".into())),
        ("epsilon", Value::F32(1e-5)),
        ("types", Value::I32s(vec![-1, 3])),
    ];
    let entry = |name: &str, kind, columns, rows| TensorEntry { name: name.into(), kind, columns, rows, matrices: 1 };
    let entries = [entry("matrix", TensorType::Q8_0, 32, 3), entry("vector", TensorType::F16, 5, 1)];
    let bytes: Vec<u8> = (0..112).collect();
    let mut writer = GgufWriter::new(NamedTempFile::new().unwrap(), &metadata, &entries).unwrap();
    for part in [0..34, 34..102, 102..112] {
        writer.write(&bytes[part]).unwrap();
    }
    assert!(writer.write(&[0]).is_err());

    let file = Gguf::open(writer.finish().unwrap().path()).unwrap();
    assert_eq!((file.architecture(), file.require("epsilon").unwrap()), ("test", 1e-5_f32));
    assert_eq!(file.require::<Vec<i32>>("types").unwrap(), [-1, 3]);
    assert_eq!(file.tensor("matrix").unwrap().bytes(), &bytes[..102]);
    assert_eq!(file.tensor("vector").unwrap().bytes(), &bytes[102..]);
    assert!(GgufWriter::new(Vec::new(), &metadata, &entries).unwrap().finish().is_err());
}

#[test]
fn a_damaged_header_is_refused_or_safe_to_read() {
    let (original, mut random) = (fs::read(BLOCKS).unwrap(), StdRng::seed_from_u64(1));
    let header_bytes = header::Header::read(&original).unwrap().data_start;
    let (scratch, mut refused) = (NamedTempFile::new().unwrap(), 0);
    for _ in 0..2000 {
        let mut damaged = original.clone();
        let at = random.random_range(0..header_bytes);
        match random.random_range(0..4) {
            0 => damaged.truncate(at),
            1 => damaged[at..at + 8].fill(255),
            2 => damaged[at] = random.random_range(0..48),
            _ => damaged[at] ^= 1 << random.random_range(0..8),
        }
        fs::write(&scratch, damaged).unwrap();
        match Gguf::open(scratch.path()) {
            Ok(file) => {
                file.tensor_names().for_each(|name| drop(file.tensor(name).unwrap().to_f32()));
                file.keys().for_each(|key| drop((file.get::<Vec<f32>>(key), file.get::<Vec<&str>>(key))));
            }
            Err(error) => {
                assert!(error.is::<Refusal>(), "{error}");
                refused += 1;
            }
        }
    }
    assert!((1000..2000).contains(&refused), "{refused}");
}
