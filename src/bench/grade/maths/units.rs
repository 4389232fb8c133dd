//! The unit that an answer names. Units are never converted, but five metres are not five centimetres.

use std::collections::BTreeMap;

use super::tokens::Token;

/// Each line has the spellings of one unit, without a plural's `s`. Other words, such as "apples", name no unit.
#[rustfmt::skip]
const SPELLINGS: &[&[&str]] = &[
    &["mm", "millimeter", "millimetre"], &["cm", "centimeter", "centimetre"], &["dm", "decimeter", "decimetre"],
    &["m", "meter", "metre"], &["km", "kilometer", "kilometre"],
    &["in", "inch", "inches"], &["ft", "foot", "feet"], &["yd", "yard"], &["mi", "mile"], &["acre"], &["hectare"],
    &["mg", "milligram"], &["g", "gram"], &["kg", "kilogram", "kilo"], &["ton", "tonne"],
    &["oz", "ounce"], &["lb", "pound"],
    &["ml", "milliliter", "millilitre"], &["l", "liter", "litre"], &["cup"], &["pint"], &["qt", "quart"], &["gal", "gallon"],
    &["ms", "millisecond"], &["s", "sec", "second"], &["min", "minute"], &["h", "hr", "hour"],
    &["day"], &["wk", "week"], &["month"], &["yr", "year"],
    &["degree", "deg"], &["radian", "rad"], &["celsius", "c"], &["fahrenheit", "f"], &["kelvin"],
    &["dollar", "usd"], &["cent"], &["euro"],
];
/// Signs that stand for a unit, wherever they are in an answer.
const SIGNS: [(&str, &str); 6] =
    [("\\circ", "degree"), ("°", "degree"), ("\\degree", "degree"), ("\\$", "dollar"), ("€", "euro"), ("¢", "cent")];
/// People leave out what qualifies these: degrees may be Celsius, and dollars may be for each hour.
const ELLIPTICAL: [&str; 4] = ["degree", "dollar", "cent", "euro"];

/// The power of each unit, under its first spelling. It is empty if the answer names none.
#[derive(Clone, Default, PartialEq)]
pub struct Unit(BTreeMap<&'static str, i32>);

impl Unit {
    /// Reads the signs in an answer's `text`, and the `words` that follow its value.
    pub fn read(text: &str, words: &[Token]) -> Self {
        let mut powers = BTreeMap::new();
        // "Per" and a slash turn all that follows upside down, and "square" raises only the next unit.
        let (mut sign, mut power, mut last) = (1, 1, None);
        for (at, token) in words.iter().enumerate() {
            let word = if let Token::Word(word) = token { word.as_str() } else { "" };
            let exponent = match word {
                "squared" => Some(2),
                "cubed" => Some(3),
                _ => token.digit().and_then(|digit| digit.to_digit(10)).map(u32::cast_signed),
            };
            if let Some((exponent, unit)) = exponent.zip(last) {
                let is_negative = at > 0 && words[at - 1] == Token::Char('-');
                powers.insert(unit, sign * if is_negative { -exponent } else { exponent });
            }
            match word {
                _ if word == "per" || *token == Token::Char('/') => sign = -1,
                "square" | "sq" => power = 2,
                "cubic" | "cu" => power = 3,
                "mph" => powers.extend([("mi", 1), ("h", -1)]),
                "kph" => powers.extend([("km", 1), ("h", -1)]),
                "" | "squared" | "cubed" => {}
                // The "in" of "5 cm in all" is no inch.
                "in" if matches!(words.get(at + 1), Some(Token::Word(next)) if next != "per") => break,
                _ => {
                    last = known(word);
                    // Other words begin a remark, as in "5 apples in all".
                    let Some(unit) = last else { break };
                    powers.entry(unit).or_insert(sign * std::mem::replace(&mut power, 1));
                }
            }
        }
        powers.extend(SIGNS.iter().filter(|(sign, _)| text.contains(sign)).map(|&(_, unit)| (unit, 1)));
        if powers.contains_key("celsius") || powers.contains_key("fahrenheit") {
            powers.insert("degree", 1);
        }
        Self(powers)
    }

    /// Whether both name a unit, and not the same one.
    pub fn contradicts(&self, other: &Self) -> bool {
        let is_short_for = |short: &Self, long: &Self| {
            short.0.iter().all(|(unit, power)| ELLIPTICAL.contains(unit) && long.0.get(unit) == Some(power))
        };
        self != other && !is_short_for(self, other) && !is_short_for(other, self)
    }
}

fn known(word: &str) -> Option<&'static str> {
    let find = |word: &str| SPELLINGS.iter().find(|spellings| spellings.contains(&word)).map(|spellings| spellings[0]);
    find(word).or_else(|| find(word.strip_suffix('s')?))
}
