//! Whether a device computes with this model's weights what the CPU reference does.
//!
//! The reference is far too slow for a large model. So both run a part of it: the output matrix, and enough layers to
//! meet each kind of layer and each type of matrix.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;

use super::text::CODE;
use super::{Check, generate};
use crate::backend::cpu::CpuDevice;
use crate::backend::{Choice, Device};
use crate::decode::{Budget, Request};
use crate::engine::{DeviceName, Engine, Pair, Setup};
use crate::model::{Layer, Mixer};
use crate::support::Monitor;

const PROMPT_TOKENS: usize = 17;
const NEW_TOKENS: usize = 8;
/// The device's best tokens in each place are looked up in a longer list of the reference's.
const COMPARED: usize = 8;
const LISTED: usize = 64;
/// Layers that bring nothing new are taken while all have fewer weights than the first figure, and others up to the second.
const PARAMETERS: [usize; 2] = [120_000_000, 3_000_000_000];
/// The most error in a log-probability, as a share of the logits' range. Rounding gives a tenth of this or less.
const TOLERANCE: f64 = 0.02;

/// Passes on an interruption, but no notice: those would speak of a model that the user did not ask for.
struct Quiet(Arc<dyn Monitor>);

impl Monitor for Quiet {
    fn interrupted(&self) -> bool {
        self.0.interrupted()
    }
}

pub fn check(setup: &Setup, device: DeviceName, monitor: &Arc<dyn Monitor>) -> Result<Check> {
    let monitor: Arc<dyn Monitor> = Arc::new(Quiet(Arc::clone(monitor)));
    let (mut engine, layers) = load_part(setup, Some(device), &monitor)?;
    let mut tokens = engine.tokenizer().encode_raw(CODE)?;
    tokens.truncate(PROMPT_TOKENS);
    let request = Request {
        max_tokens: NEW_TOKENS,
        ignore_eos: true,
        logprobs: COMPARED,
        prompt_logprobs: true,
        ..Request::default()
    };
    let own = generate(&mut engine, &tokens, &request)?;
    drop(engine);

    tokens.extend(&own.tokens);
    let request = Request { max_tokens: 1, logprobs: LISTED, ..request };
    let reference = generate(&mut load_part(setup, None, &monitor)?.0, &tokens, &request)?.prompt_logprobs;
    let (of_prompt, of_answer) = reference.split_at(own.prompt_logprobs.len());
    let prefill = median_error(own.prompt_logprobs.iter().map(|choice| &choice.top), of_prompt);
    let decoding = median_error(own.logprobs.iter(), of_answer);
    let finding = format!(
        "on {} of {} layers, {device} is off the CPU reference by {prefill:.1e} in a prefill and {decoding:.1e} in \
         decoding, where {TOLERANCE} is allowed",
        layers[0], layers[1]
    );
    let agrees = prefill <= TOLERANCE && decoding <= TOLERANCE;
    let cause = (!agrees).then_some(super::BROKEN_KERNEL);
    Ok(Check::new("reference", finding, cause).with("prefill_error", prefill).with("decoding_error", decoding))
}

/// Loads the chosen layers on a device, or else on the reference. Also returns their number, and that of all layers.
fn load_part(setup: &Setup, device: Option<DeviceName>, monitor: &Arc<dyn Monitor>) -> Result<(Engine, [usize; 2])> {
    let name = device.unwrap_or(DeviceName::Cpu);
    // Forced kernels are a GPU's if the setup has one.
    let takes_kernels = device.is_some() && (name.is_gpu() || setup.devices == [DeviceName::Cpu]);
    let setup = Setup {
        draft: Some("none".to_owned()),
        budget: Budget::Nodes(0),
        devices: vec![name],
        split: Vec::new(),
        draft_device: DeviceName::Auto,
        kernels: setup.kernels.clone().filter(|_| takes_kernels),
        card: setup.card.clone().filter(|_| name.is_gpu()),
        ..setup.clone()
    };
    let mut pair = Pair::open(&setup, Arc::clone(monitor))?;
    let layers = &mut pair.models.target.layers;
    let (all, mut chosen) = (layers.len(), choose(layers).into_iter());
    layers.retain(|_| chosen.next() == Some(true));
    let counts = [layers.len(), all];
    if device.is_none() {
        let reference: Rc<dyn Device> = Rc::new(CpuDevice::reference(Arc::clone(monitor)));
        pair.placement.replace(name, &reference);
    }
    let plan = pair.plan(PROMPT_TOKENS + NEW_TOKENS + 1)?;
    Ok((Engine::upload(pair, plan)?, counts))
}

/// Says of each layer whether it is taken.
fn choose(layers: &[Layer]) -> Vec<bool> {
    let (mut met, mut taken) = (BTreeSet::new(), 0);
    let is_taken = |layer: &Layer| {
        let is_recurrent = matches!(layer.mixer, Mixer::DeltaNet(_));
        let kinds: BTreeSet<_> = layer.tensors().map(|tensor| (is_recurrent, tensor.kind)).collect();
        let is_taken = taken < PARAMETERS[usize::from(!kinds.is_subset(&met))];
        if is_taken {
            taken += layer.tensors().map(|tensor| tensor.rows * tensor.columns).sum::<usize>();
            met.extend(kinds);
        }
        is_taken
    };
    layers.iter().map(is_taken).collect()
}

/// The median over places, since rounding may rightly send a row to another expert.
fn median_error<'a>(own: impl Iterator<Item = &'a Vec<(u32, f32)>>, reference: &[Choice]) -> f64 {
    let error = |(own, reference): (&Vec<(u32, f32)>, &Choice)| {
        let (low, high) = reference.range.unwrap_or_default();
        // A token that the reference does not list is wrong by any measure.
        let gap = |&(token, logprob): &(u32, f32)| {
            reference
                .top
                .iter()
                .find(|listed| listed.0 == token)
                .map_or(high - low, |listed| (listed.1 - logprob).abs())
        };
        f64::from(own.iter().map(gap).sum::<f32>() / own.len() as f32 / (high - low).max(f32::MIN_POSITIVE))
    };
    let mut errors: Vec<f64> = own.zip(reference).map(error).collect();
    errors.sort_by(f64::total_cmp);
    errors[errors.len() / 2]
}
