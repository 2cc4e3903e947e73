// Pages describe what they show, and `render` changes only what differs. So a refresh keeps focus, selection, scroll
// and what has been typed. Strings always become text nodes: nothing here can make markup of them.

/** @typedef {Record<string, any>} Props */
/** @typedef {View | Element | string | number | boolean | null | undefined | Children} Child */
/** @typedef {Array<Child>} Children */
/** @typedef {{ node: ChildNode, from: View | Element | string }} Drawn */

const SVG = "http://www.w3.org/2000/svg";

export class View {
  /** @param {string} tag @param {Props} props @param {Children} children */
  constructor(tag, props, children) {
    this.tag = tag;
    this.props = props;
    this.children = children;
  }
}

/**
 * Describes an element, as in `h("a.button", { href }, "Open")`. The props may be left out. Among them, `key` tells
 * siblings apart, `style` is an object, `on…` are handlers, and the others are attributes.
 * @param {string} selector @param {Props | Child} [first] @param {Children} children
 */
export function h(selector, first, ...children) {
  const [tag, ...classes] = selector.split(".");
  const hasProps = first?.constructor === Object;
  /** @type {Props} */
  const props = hasProps ? { .../** @type {Props} */ (first) } : {};
  props.class = [...classes, props.class].filter(Boolean).join(" ") || null;
  return new View(tag, props, hasProps || first === undefined ? children : [/** @type {Child} */ (first), ...children]);
}

/** @type {WeakMap<Element, Map<string, Drawn>>} */
const drawn = new WeakMap();

/** Makes `parent` show these children. An `Element` among them is placed as it is.
 * @param {Element} parent @param {Children} children */
export function render(parent, ...children) {
  const before = drawn.get(parent) ?? new Map();
  /** @type {Map<string, Drawn>} */
  const after = new Map();
  for (const [place, child] of flatten(children, "")) {
    const key = after.has(place) ? `${place}/${after.size}` : place;
    after.set(key, { node: update(parent, before.get(key), child), from: child });
  }
  for (const [key, { node }] of before) {
    if (after.get(key)?.node !== node) node.remove();
  }
  let next = parent.firstChild;
  for (const { node } of after.values()) {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
  drawn.set(parent, after);
}

/**
 * A child without a key is known by its place, which one that is left out does not shift.
 * @param {Children} children @param {string} path @returns {Generator<[string, View | Element | string]>}
 */
function* flatten(children, path) {
  for (const [index, child] of children.entries()) {
    if (Array.isArray(child)) yield* flatten(child, `${path}${index}.`);
    else if (child instanceof View) yield ["key" in child.props ? `${path}#${child.props.key}` : path + index, child];
    else if (child instanceof Element) yield [path + index, child];
    else if (typeof child === "number" || (typeof child === "string" && child)) yield [path + index, String(child)];
  }
}

/** @param {Element} parent @param {Drawn | undefined} old @param {View | Element | string} child */
function update(parent, old, child) {
  if (child instanceof Element) return child;
  if (typeof child === "string") {
    if (typeof old?.from !== "string") return document.createTextNode(child);
    if (old.from !== child) old.node.nodeValue = child;
    return old.node;
  }
  const last = old?.from instanceof View && old.from.tag === child.tag ? old.from : null;
  const element = old && last ? /** @type {HTMLElement} */ (old.node) : create(parent, child.tag);
  // An element that is described without children may be drawn into by others.
  if (child.children.length || last?.children.length) render(element, ...child.children);
  setProps(element, last?.props ?? {}, child.props);
  return element;
}

/** @param {Element} parent @param {string} tag */
function create(parent, tag) {
  const isSvg = tag === "svg" || parent.namespaceURI === SVG;
  return isSvg ? document.createElementNS(SVG, tag) : document.createElement(tag);
}

/** @param {HTMLElement | SVGElement} element @param {Props} before @param {Props} after */
function setProps(element, before, after) {
  for (const name of Object.keys({ ...before, ...after })) {
    const value = after[name];
    if (name === "key" || value === before[name]) continue;
    if (name === "style") {
      for (const key of Object.keys({ ...before.style, ...value })) element.style.setProperty(key, value?.[key] ?? "");
    } else if (name.startsWith("on")) Reflect.set(element, name, value ?? null);
    else if (name === "value" || name === "checked") Reflect.set(element, name, value ?? "");
    else if (value === false || value == null) element.removeAttribute(name);
    else element.setAttribute(name, value === true ? "" : value);
  }
}

/** What is in the control that an event came from. @param {Event} event */
export const valueOf = (event) => /** @type {HTMLInputElement} */ (event.target).value;
