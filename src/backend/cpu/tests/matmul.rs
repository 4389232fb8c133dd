//! The fast matmuls against the reference.

use super::*;

fn multiply(device: &CpuDevice, part: &Tensor, operand: &[f32]) -> Vec<f32> {
    let (mut blueprint, rows) = (Blueprint::default(), operand.len() / part.columns);
    let from = blueprint.add_buffer(Buffer { rows, width: part.columns });
    let to = blueprint.add_buffer(Buffer { rows, width: part.rows });
    let matrix = blueprint.add_matrix(Matrix { parts: vec![part.clone()], bias: None });
    let ops = vec![Op::Load { from }, Op::Project { matrix }, Op::Store { to }];
    let program = blueprint.add_program(Program { kind: ProgramKind::Block, rows, ops });
    let mut backend = device.load(blueprint).unwrap();
    backend.write(from, operand).unwrap();
    backend.run(program, &Pass::new(0, Rows::Consecutive(rows))).unwrap();
    backend.read(to, rows).unwrap()
}

fn assert_near_reference(part: &Tensor, operand: &[f32], tolerance: f32) {
    let expected = multiply(&CpuDevice::reference(Arc::new(Silent)), part, operand);
    for variant in CpuDevice::variants() {
        let error = error(&multiply(&device(variant, 2), part, operand), &expected);
        assert!(error < tolerance, "{variant}, {:?}: {error}", part.kind);
    }
}

/// Bytes with ±127 in each group are rounded without loss, so only the order of f32 sums is left to differ.
#[test]
fn operands_that_fit_bytes_give_the_reference_product() {
    let rng = &mut StdRng::seed_from_u64(1);
    for kind in TensorType::ALL {
        for rows in (1..=9).chain([23]) {
            let part = tensor(kind, kind.block().0.max(4) * rng.random_range(1..12), rng.random_range(1..70), rng);
            let operand: Vec<f32> = (0..rows * part.columns)
                .map(|at| if at % 32 == 5 || at < part.columns { 127 } else { rng.random_range(-127..=127) } as f32)
                .collect();
            assert_near_reference(&part, &operand, 2e-5);
        }
    }
}

/// Many rows share one decoding of the weights, which goes by stretches of columns and slabs of rows.
#[test]
fn a_row_has_the_same_bits_alone_and_among_many() {
    let rng = &mut StdRng::seed_from_u64(4);
    for kind in TensorType::ALL {
        let block = kind.block().0.max(4);
        let part =
            tensor(kind, rng.random_range(1100..1300usize).next_multiple_of(block), rng.random_range(17..40), rng);
        let operand = numbers(rng.random_range(66..110) * part.columns, rng);
        for variant in CpuDevice::variants() {
            let device = device(variant, 1);
            let alone: Vec<f32> = operand.chunks(part.columns).flat_map(|row| multiply(&device, &part, row)).collect();
            assert!(bits(&multiply(&device, &part, &operand)) == bits(&alone), "{variant}, {kind:?}");
        }
    }
}

/// Rounding uniform values to 255 steps leaves an error of 1/255 of their length.
#[test]
fn an_outlier_costs_precision_only_in_its_own_group() {
    let rng = &mut StdRng::seed_from_u64(2);
    let mut bytes = tensor(TensorType::Q8_0, 1024, 64, rng).bytes().to_vec();
    bytes.chunks_exact_mut(TensorType::Q8_0.bytes(1024)).for_each(|row| row[..2].fill(0));
    let mut operand = numbers(1024, rng);
    operand[3] = 3e4;
    assert_near_reference(&Tensor::from_bytes("blind to group 0", TensorType::Q8_0, 1024, bytes), &operand, 0.006);
}

#[test]
fn what_is_not_finite_reaches_the_product() {
    let rng = &mut StdRng::seed_from_u64(3);
    for (kind, variant) in
        TensorType::ALL.into_iter().flat_map(|kind| CpuDevice::variants().into_iter().map(move |name| (kind, name)))
    {
        let mut operand = numbers(4 * 256, rng);
        (operand[9], operand[256 + 31], operand[512 + 255]) = (f32::NAN, f32::INFINITY, f32::NEG_INFINITY);
        operand[768..800].fill(0.0);
        let product = multiply(&device(variant, 1), &tensor(kind, 256, 20, rng), &operand);
        assert!(product.iter().enumerate().all(|(at, value)| value.is_finite() == (at >= 60)), "{variant}, {kind:?}");
    }
}

/// Each of six matmuls in a row may round its operand, by up to 1% for bell-shaped values.
#[test]
fn whole_models_stay_near_the_reference() {
    for seed in 0..6 {
        let inputs = numbers(20 * WIDTH, &mut StdRng::seed_from_u64(seed));
        let run = |device: CpuDevice| {
            forward(&mut *device.load(Builder::model(seed, 20)).unwrap(), 0, Rows::Consecutive(20), &inputs)
        };
        let expected = run(CpuDevice::reference(Arc::new(Silent)));
        for variant in CpuDevice::variants() {
            let error = error(&run(device(variant, 2)), &expected);
            assert!(error < 0.04, "{variant}, seed {seed}: {error}");
        }
    }
}
