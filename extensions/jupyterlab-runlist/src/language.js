import { StreamLanguage } from '@codemirror/language';

const VARIABLE_PATTERN = /^\$(?:\{[^}]*\}|\w+)/;
const NUMBER_PATTERN = /^[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?(?=\s|$)/i;

// The style of the second word of a line, keyed by the directive of the line.
const OPERAND_STYLES = {
  set: 'propertyName',
  vary: 'variableName.special',
  after: 'variableName.definition',
  with: 'variableName.definition',
  run: 'variableName.definition'
};

function readDirective(stream, state) {
  if (stream.match(/^%%runlist\b.*/)) {
    return 'meta';
  }
  const keyword = stream.match(/^(?:set|vary|after|with)(?=\s|$)/i);
  if (keyword) {
    state.directive = keyword[0].toLowerCase();
    return 'keyword';
  }
  state.directive = 'run';
  return stream.match(/^\d+(?:\.\.\d+)?(?=\s|$)/) ? 'number' : undefined;
}

function readToken(stream, state) {
  if (stream.sol()) {
    Object.assign(state, createState());
  }
  if (state.isQuoted) {
    return readQuotedToken(stream, state);
  }
  if (stream.eatSpace()) {
    state.wordIndex += state.directive ? 1 : 0;
    return null;
  }
  const isWordStart = stream.sol() || /\s/.test(stream.string[stream.pos - 1]);
  if (isWordStart && stream.match(/^#.*/)) {
    return 'comment';
  }
  const directiveStyle = state.directive ? undefined : readDirective(stream, state);
  if (directiveStyle) {
    return directiveStyle;
  }
  if (stream.match(/^\{\{.*?\}\}/)) {
    return 'meta';
  }
  if (stream.match(VARIABLE_PATTERN)) {
    return 'variableName.special';
  }
  // An unmatched quote, as in a description, is an ordinary character.
  if (stream.match(/^'[^']*'/)) {
    return 'string';
  }
  if (stream.match(/^"(?=(?:[^"\\]|\\.)*")/)) {
    state.isQuoted = true;
    return 'string';
  }
  if (state.wordIndex > 1) {
    if (state.directive === 'with' && isWordStart && stream.match(/^\w+(?==)/)) {
      return 'propertyName';
    }
    if (state.directive !== 'run' && state.directive !== 'after' && stream.match(NUMBER_PATTERN)) {
      return 'number';
    }
    if (stream.match(state.directive === 'run' ? /^[|&;<>]+/ : /^=/)) {
      return 'operator';
    }
  }
  stream.match(/^\\?.[\w.-]*/) || stream.next();
  const isOperand = state.wordIndex === 1 || (state.wordIndex > 1 && state.directive === 'after');
  return isOperand ? OPERAND_STYLES[state.directive] : null;
}

function readQuotedToken(stream, state) {
  if (stream.match(VARIABLE_PATTERN)) {
    return 'variableName.special';
  }
  if (stream.eat('"')) {
    state.isQuoted = false;
  } else {
    stream.match(/^\\?.[^"\\$]*/) || stream.next();
  }
  return 'string';
}

function createState() {
  return { directive: '', wordIndex: 0, isQuoted: false };
}

export const runlistLanguage = StreamLanguage.define({
  name: 'runlist',
  startState: createState,
  token: readToken,
  languageData: { commentTokens: { line: '#' } }
});
