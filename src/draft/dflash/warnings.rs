//! Values that converters are known to get wrong. A wrong one raises no error, so each warning names its fix.

use super::dialect::Dialect;
use crate::support::setting::DRAFT_SET;

/// That of Qwen3.5 and its successors.
const QWEN35_VOCABULARY: usize = 248_320;
const QWEN_27B_WIDTH: usize = 5120;

/// What a draft will run with.
#[derive(Clone, Copy)]
pub struct Facts<'a> {
    pub dialect: Dialect,
    pub is_dflash2: bool,
    pub vocabulary: usize,
    pub width: usize,
    pub target_layers: usize,
    pub layers: usize,
    pub taps: &'a [usize],
    pub rope_base: f32,
    pub mask_token: u32,
    pub slides: bool,
    /// The file's flag.
    pub causal: Option<bool>,
}

pub struct MetadataWarning {
    cause: String,
    /// Keys and values for `--draft-set`.
    pub fix: Vec<(&'static str, String)>,
}

impl MetadataWarning {
    pub fn new(cause: impl Into<String>, key: &'static str, value: impl Into<String>) -> Self {
        Self { cause: cause.into(), fix: vec![(key, value.into())] }
    }

    /// In the spelling that counts from zero, as `config.json` does.
    pub fn about_taps(cause: impl Into<String>, taps: &[usize]) -> Self {
        Self::new(cause, "target_layer_ids", taps.iter().map(usize::to_string).collect::<Vec<_>>().join(","))
    }

    pub fn message(&self) -> String {
        let flags = self.fix.iter().map(|(key, value)| format!(" {DRAFT_SET} {key}={value}"));
        format!("{}:{}", self.cause, flags.collect::<String>())
    }
}

/// The taps that DFlash's authors choose for a target of that depth.
pub fn usual_taps(count: usize, target_layers: usize) -> Vec<usize> {
    if count == 1 {
        return vec![target_layers / 2];
    }
    let span = target_layers.saturating_sub(4) as f64;
    (0..count).map(|tap| (1.0 + tap as f64 * span / (count - 1) as f64).round_ties_even() as usize).collect()
}

pub fn warnings(facts: Facts<'_>) -> Vec<MetadataWarning> {
    let Facts { dialect, is_dflash2, layers, taps, slides, causal, .. } = facts;
    let (is_qwen35, is_lucebox) = (facts.vocabulary == QWEN35_VOCABULARY, dialect == Dialect::Lucebox);
    let mut warnings = Vec::new();
    if is_qwen35 && facts.rope_base == 1e6 {
        let cause = "its RoPE base of 1e6 is a converter's default, and the published drafts for this family have 1e7";
        warnings.push(MetadataWarning::new(cause, "rope.freq_base", "1e7"));
    }
    if is_qwen35 && is_lucebox && layers == 6 && facts.mask_token == 248_070 {
        let cause = "its mask token 248070 is a converter's default, and the published 6-layer drafts have 248077";
        warnings.push(MetadataWarning::new(cause, "mask_token_id", "248077"));
    }
    let window = match layers {
        _ if slides || !is_qwen35 => None,
        5 if is_dflash2 => Some(("the published DFlash2 draft has", "2048", "1,1,1,1,1")),
        5 if is_lucebox && facts.width == QWEN_27B_WIDTH => {
            Some(("the draft for Qwen3.6-27B has", "2048", "1,1,1,1,0"))
        }
        6 => Some(("the published 6-layer drafts have", "4096", "1,1,1,1,1,0")),
        _ => None,
    };
    if let Some((published, size, pattern)) = window {
        let mut warning = MetadataWarning::new(
            format!("it has no sliding window, but {published} one"),
            "attention.sliding_window",
            size,
        );
        warning.fix.push(("attention.sliding_window_pattern", pattern.to_owned()));
        warnings.push(warning);
    }
    if is_dflash2 && causal == Some(true) {
        warnings.push(MetadataWarning::new("it is marked causal, but DFlash2 is not", "attention.causal", "false"));
    }
    if !is_dflash2 && slides && dialect == Dialect::Buun && causal == Some(false) {
        let cause = "its converter marks every draft as not causal, so the sliding layers are taken to be causal, \
                     as in the reference. To obey the file";
        warnings.push(MetadataWarning::new(cause, "attention.causal", "false"));
    }
    let usual = usual_taps(taps.len(), facts.target_layers);
    let shifted = |by: isize| taps.iter().zip(&usual).all(|(&tap, &usual)| tap as isize - usual as isize == by);
    if !is_dflash2 && taps.len() > 2 && (shifted(1) || shifted(-1)) {
        let cause =
            "each of its taps is one layer from the usual one, as when a converter miscounts. For the usual ones";
        warnings.push(MetadataWarning::about_taps(cause, &usual));
    }
    warnings
}

#[cfg(test)]
mod tests {
    use super::*;

    const SOUND: Facts<'_> = Facts {
        dialect: Dialect::Lucebox,
        is_dflash2: false,
        vocabulary: QWEN35_VOCABULARY,
        width: QWEN_27B_WIDTH,
        target_layers: 64,
        layers: 5,
        taps: &[1, 16, 31, 46, 61],
        rope_base: 1e7,
        mask_token: 248_070,
        slides: true,
        causal: None,
    };

    #[test]
    fn the_usual_taps_are_those_of_the_published_drafts() {
        assert_eq!(usual_taps(5, 64), SOUND.taps);
        assert_eq!(usual_taps(8, 64), [1, 10, 18, 27, 35, 44, 52, 61]);
        assert_eq!(usual_taps(8, 40), [1, 6, 11, 16, 22, 27, 32, 37]);
        assert_eq!(usual_taps(5, 36), [1, 9, 17, 25, 33]);
    }

    #[test]
    fn each_known_mistake_names_its_cure_and_sound_files_get_none() {
        let window = |size, pattern| {
            format!("attention.sliding_window={size} Setup::draft_set attention.sliding_window_pattern={pattern}")
        };
        let cases = [
            (Facts { rope_base: 1e6, ..SOUND }, "rope.freq_base=1e7".to_owned()),
            (Facts { layers: 6, ..SOUND }, "mask_token_id=248077".to_owned()),
            (Facts { slides: false, ..SOUND }, window(2048, "1,1,1,1,0")),
            (Facts { slides: false, layers: 6, mask_token: 248_077, ..SOUND }, window(4096, "1,1,1,1,1,0")),
            (Facts { is_dflash2: true, causal: Some(true), ..SOUND }, "attention.causal=false".to_owned()),
            (Facts { taps: &[0, 15, 30, 45, 60], ..SOUND }, "target_layer_ids=1,16,31,46,61".to_owned()),
        ];
        for (facts, fix) in cases {
            let [warning] = &warnings(facts)[..] else { panic!("not one warning for {fix}") };
            assert!(warning.message().ends_with(&format!(": Setup::draft_set {fix}")), "{}", warning.message());
        }
        let first_release = Facts { slides: false, dialect: Dialect::LlamaCpp, ..SOUND };
        for facts in [SOUND, first_release, Facts { rope_base: 1e6, vocabulary: 151_936, ..SOUND }] {
            assert!(warnings(facts).is_empty());
        }
    }
}
