// Turns a program's output into lines, as a terminal would: colours, carriage returns, and the cursor movements that
// progress bars use. Other escape sequences are dropped.

/** @typedef {{ fore?: string, back?: string, bold?: boolean, faint?: boolean, italic?: boolean, underline?: boolean, inverse?: boolean }} Style */
/** @typedef {{ text: string, style: Style }} Span */
/** @typedef {{ spans: Span[], text: string, isNote?: boolean }} Line */

/** A longer line goes on in the next row, so output without any newline costs no more than other output. */
const COLUMNS = 1000;
const ROWS = 200;
const MOST_LINES = 200_000;
const MOST_WEIGHT = 16 << 20;
const TAB = 8;
/** @type {Style} */
const PLAIN = {};

export const ESCAPE = /\x1b(?:\[([0-?]*)[ -/]*([@-~])|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])/g;
const CONTROL = new RegExp(`${ESCAPE.source}|[\\x00-\\x1f\\x7f]`, "g");
const UNFINISHED_ESCAPE = /\x1b(?:\[[0-?]{0,64}|\][^\x07\x1b\n]{0,2000}\x1b?|[ -/]?)$/;

/** @type {Record<number, Style>} */
const SWITCHES = {
  1: { bold: true },
  2: { faint: true },
  3: { italic: true },
  4: { underline: true },
  7: { inverse: true },
  22: { bold: false, faint: false },
  23: { italic: false },
  24: { underline: false },
  27: { inverse: false },
  39: { fore: undefined },
  49: { back: undefined },
};

/** One of the 256: the theme's 16, a cube of 216, and 24 greys. @param {number} index */
function indexed(index) {
  if (index < 16) return `var(--ansi-${index})`;
  if (index >= 232) return rgb(Array(3).fill(8 + (index - 232) * 10));
  const levels = [36, 6, 1].map((step) => Math.floor((index - 16) / step) % 6);
  return rgb(levels.map((level) => level && 55 + level * 40));
}

/** @param {number[]} channels */
const rgb = (channels) => `rgb(${channels.join(" ")})`;

/** @param {Style} style @param {number[]} codes */
function restyle(style, codes) {
  for (let code = codes.shift(); code !== undefined; code = codes.shift()) {
    const [tens, ones] = [Math.floor(code / 10), code % 10];
    const layer = tens === 3 || tens === 9 ? "fore" : "back";
    if (code === 0) style = PLAIN;
    else if (code in SWITCHES) style = { ...style, ...SWITCHES[code] };
    else if (code === 38 || code === 48) {
      style = { ...style, [layer]: codes.shift() === 5 ? indexed(codes.shift() ?? 0) : rgb(codes.splice(0, 3)) };
    } else if ([3, 4, 9, 10].includes(tens) && ones < 8)
      style = { ...style, [layer]: indexed(ones + (tens > 4 ? 8 : 0)) };
  }
  return style;
}

/** The spans between two columns. @param {Span[]} spans @param {number} from @param {number} [to] */
export function slice(spans, from, to = Infinity) {
  let start = 0;
  return spans.flatMap(({ text, style }) => {
    const part = text.slice(Math.max(from - start, 0), Math.max(to - start, 0));
    start += text.length;
    return part ? [{ text: part, style }] : [];
  });
}

/** About how much memory it takes. @param {Line} line */
const weight = ({ text, spans }) => text.length + 32 * spans.length;

export class Screen {
  /** @type {Line[]} */
  lines = [{ spans: [], text: "" }];
  /** How many lines have been let go of, to bound the memory. */
  dropped = 0;
  widest = 0;
  #weight = 0;
  #row = 0;
  #column = 0;
  #style = PLAIN;
  /** Each stream may stop within a character or an escape sequence.
   * @type {Map<number, { decoder: TextDecoder, rest: string }>} */
  #streams = new Map();

  /** Without the empty line that the cursor waits in. */
  get length() {
    return this.lines.length - (this.lines.at(-1)?.text ? 0 : 1);
  }

  /** @param {number} source @param {Uint8Array} bytes */
  write(source, bytes) {
    const stream = this.#streams.get(source) ?? { decoder: new TextDecoder(), rest: "" };
    this.#streams.set(source, stream);
    const whole = stream.rest + stream.decoder.decode(bytes, { stream: true });
    stream.rest = UNFINISHED_ESCAPE.exec(whole.slice(-2100))?.[0] ?? "";
    const text = whole.slice(0, whole.length - stream.rest.length);
    let done = 0;
    for (const match of text.matchAll(CONTROL)) {
      this.#print(text.slice(done, match.index));
      if (match[2]) this.#command(match[2], match[1]);
      else this.#control(match[0]);
      done = match.index + match[0].length;
    }
    this.#print(text.slice(done));
    this.#trim();
  }

  /** Towline's own words, on a line of their own. @param {string} text */
  note(text) {
    this.#moveTo(this.length, 0);
    this.#style = PLAIN;
    this.lines[this.#row].isNote = true;
    this.#print(text);
    this.#moveTo(this.#row + 1, 0);
  }

  /** @param {number} row @param {number} column */
  #moveTo(row, column) {
    this.#row = Math.max(row, this.lines.length - ROWS, 0);
    this.#column = Math.min(Math.max(column, 0), COLUMNS);
    while (this.lines.length <= this.#row) this.lines.push({ spans: [], text: "" });
  }

  /** @param {string} text */
  #print(text) {
    for (let done = 0; done < text.length;) {
      if (this.#column >= COLUMNS) this.#moveTo(this.#row + 1, 0);
      let end = done + COLUMNS - this.#column;
      if ((text.codePointAt(end - 1) ?? 0) > 0xffff) end += 1;
      const part = text.slice(done, end);
      this.#replace(this.#column, this.#column + part.length, part);
      this.#column += part.length;
      done = end;
    }
  }

  /** In the cursor's line. @param {number} from @param {number} to @param {string} text */
  #replace(from, to, text) {
    const line = this.lines[this.#row];
    const { spans, text: before } = line;
    this.#weight -= weight(line);
    const gap = text && " ".repeat(Math.max(from - before.length, 0));
    if (from < before.length)
      line.spans = [...slice(spans, 0, from), { text, style: this.#style }, ...slice(spans, to)];
    else if (gap) spans.push({ text: gap, style: PLAIN }, { text, style: this.#style });
    else if (text) spans.push({ text, style: this.#style });
    line.text = before.slice(0, from) + gap + text + before.slice(to);
    this.#weight += weight(line);
    this.widest = Math.max(this.widest, line.text.length);
  }

  /** @param {string} character */
  #control(character) {
    const [row, column] = [this.#row, this.#column];
    if (character === "\n") this.#moveTo(row + 1, 0);
    else if (character === "\r") this.#moveTo(row, 0);
    else if (character === "\b") this.#moveTo(row, column - 1);
    else if (character === "\t") this.#moveTo(row, column + TAB - (column % TAB));
  }

  /** @param {string} letter @param {string} parameters */
  #command(letter, parameters) {
    // With colons, a true colour has an empty field for its colour space.
    const codes = parameters.replaceAll("::", ":").split(/[;:]/).map(Number);
    if (codes.some(Number.isNaN)) return;
    const [row, column, steps] = [this.#row, this.#column, codes[0] || 1];
    const below = Math.min(row + steps, this.lines.length);
    if (letter === "m") this.#style = restyle(this.#style, codes);
    else if (letter === "A") this.#moveTo(row - steps, column);
    else if (letter === "B") this.#moveTo(below, column);
    else if (letter === "C") this.#moveTo(row, column + steps);
    else if (letter === "D") this.#moveTo(row, column - steps);
    else if (letter === "E") this.#moveTo(below, 0);
    else if (letter === "F") this.#moveTo(row - steps, 0);
    else if (letter === "G") this.#moveTo(row, steps - 1);
    else if (letter === "K" && codes[0] === 1) this.#replace(0, column + 1, " ".repeat(column + 1));
    else if (letter === "K") this.#replace(codes[0] ? 0 : column, Infinity, "");
    else if (letter === "J" && !codes[0]) {
      this.#replace(column, Infinity, "");
      this.#forget(row + 1, Infinity);
    }
  }

  /** @param {number} row @param {number} amount */
  #forget(row, amount) {
    for (const line of this.lines.splice(row, amount)) this.#weight -= weight(line);
  }

  #trim() {
    while (this.lines.length > MOST_LINES || this.#weight > MOST_WEIGHT) {
      const amount = Math.floor(this.lines.length / 10);
      this.#forget(0, amount);
      this.dropped += amount;
      this.#row -= amount;
    }
  }
}
