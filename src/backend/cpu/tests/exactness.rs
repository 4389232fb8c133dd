//! A node's bits are those of plain decoding.

use super::*;

/// One row at a time, each committed. Returns the results of all.
fn decode_plainly(backend: &mut dyn Backend, start: usize, inputs: &[f32]) -> Vec<f32> {
    let mut results = Vec::new();
    for (at, input) in inputs.chunks(WIDTH).enumerate() {
        results.extend(forward(backend, start + at, Rows::Nodes { tree: &Tree::new(0), first: 0 }, input));
        backend.commit(SEQUENCE, start + at, &[0]).unwrap();
    }
    results
}

/// Evaluates a tree in one or more passes, each of which extends it.
fn grow(backend: &mut dyn Backend, start: usize, whole: &Tree, inputs: &[f32], rng: &mut StdRng) -> Vec<f32> {
    let (mut tree, mut results) = (Tree::new(0), Vec::new());
    while results.len() < inputs.len() {
        let first = results.len() / WIDTH;
        let size = if rng.random() { whole.size() } else { rng.random_range(first + 1..=whole.size()) };
        for node in tree.size()..size {
            tree.push(whole.parent(node).unwrap(), 0);
        }
        results.extend(forward(
            backend,
            start,
            Rows::Nodes { tree: &tree, first },
            &inputs[first * WIDTH..size * WIDTH],
        ));
    }
    results
}

fn along(path: &[usize], rows: &[f32]) -> Vec<f32> {
    path.iter().flat_map(|node| &rows[node * WIDTH..][..WIDTH]).copied().collect()
}

#[test]
fn trees_give_the_bits_of_plain_decoding() {
    // On both sides of a tile, a segment, and the point where the stripes wrap around.
    let prompts = [0, 1, 2, 3, 55, 62, 63, 64, 65, 127, 250, 256, 509, 2040];
    for (seed, length) in (0..).zip(prompts) {
        for variant in CpuDevice::variants() {
            let rng = &mut StdRng::seed_from_u64(seed);
            let mut speculating = device(variant, rng.random_range(2..=4)).load(Builder::model(seed, 4000)).unwrap();
            let mut plain = device(variant, 1).load(Builder::model(seed, length + 3 * MAX_ROWS)).unwrap();
            let prompt = numbers(length * WIDTH, rng);
            prefill(&mut *speculating, &prompt);
            prefill(&mut *plain, &prompt);
            let mut start = length;
            for most in [9, 40, MAX_ROWS] {
                let tree = Tree::random(rng.random_range(most / 2..=most), rng.random_range(1..12), rng);
                let inputs = numbers(tree.size() * WIDTH, rng);
                let results = grow(&mut *speculating, start, &tree, &inputs, rng);
                let path = tree.path(rng.random_range(0..tree.size()));
                let expected = decode_plainly(&mut *plain, start, &along(&path, &inputs));
                assert!(bits(&along(&path, &results)) == bits(&expected), "{variant}, seed {seed}, path {path:?}");
                speculating.commit(SEQUENCE, start, &path).unwrap();
                start += path.len();
            }
        }
    }
}

#[test]
fn every_node_is_exact_and_a_reset_forgets_all() {
    for seed in 20..26 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let mut backend = device(CpuDevice::variants()[0], 2).load(Builder::model(seed, 200)).unwrap();
        let (prompt, tree) = (numbers(60 * WIDTH, rng), Tree::random(24, 6, rng));
        let inputs = numbers(tree.size() * WIDTH, rng);
        prefill(&mut *backend, &prompt);
        let results = grow(&mut *backend, 60, &tree, &inputs, rng);
        for path in (0..tree.size()).map(|node| tree.path(node)) {
            prefill(&mut *backend, &prompt);
            let expected = decode_plainly(&mut *backend, 60, &along(&path, &inputs));
            assert!(bits(&along(&path, &results)) == bits(&expected), "seed {seed}, path {path:?}");
        }
    }
}

#[test]
fn consecutive_rows_give_the_bits_of_plain_decoding_too() {
    for seed in 30..36 {
        let inputs = numbers(100 * WIDTH, &mut StdRng::seed_from_u64(seed));
        let mut backend = device(CpuDevice::variants()[0], 2).load(Builder::model(seed, 100)).unwrap();
        let expected = decode_plainly(&mut *backend, 0, &inputs);
        backend.reset(SEQUENCE, 0).unwrap();
        for rows in [0..1, 1..3, 3..100] {
            let cells = rows.start * WIDTH..rows.end * WIDTH;
            let found = forward(&mut *backend, rows.start, Rows::Consecutive(rows.len()), &inputs[cells.clone()]);
            assert!(bits(&found) == bits(&expected[cells]), "seed {seed}, rows {rows:?}");
        }
    }
}

#[test]
fn a_nan_stays_in_its_own_branch() {
    for seed in 40..44 {
        let mut tree = Tree::new(0);
        let [broken, sound] = [tree.push(0, 1), tree.push(0, 2)];
        let [heir, cousin] = [tree.push(broken, 3), tree.push(sound, 4)];
        let mut inputs = numbers(tree.size() * WIDTH, &mut StdRng::seed_from_u64(seed));
        inputs[broken * WIDTH + 7] = f32::NAN;
        for variant in CpuDevice::variants() {
            let mut backend = device(variant, 1).load(Builder::model(seed, 10)).unwrap();
            let results = forward(&mut *backend, 0, Rows::Nodes { tree: &tree, first: 0 }, &inputs);
            assert!(along(&[broken, heir], &results).iter().all(|value| value.is_nan()));
            let expected = decode_plainly(&mut *backend, 0, &along(&tree.path(cousin), &inputs));
            assert!(bits(&along(&tree.path(cousin), &results)) == bits(&expected));
        }
    }
}
