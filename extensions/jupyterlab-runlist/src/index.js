import { LanguageSupport } from '@codemirror/language';
import { Compartment, EditorState, Prec } from '@codemirror/state';
import {
  EditorExtensionRegistry,
  IEditorExtensionRegistry,
  IEditorLanguageRegistry
} from '@jupyterlab/codemirror';

import { runlistLanguage } from './language.js';

const MIME_TYPE = 'text/x-runlist';
const MAGIC_PATTERN = /^\s*%%runlist(?:\s|$)/;
const LANGUAGE_OVERRIDE = Prec.highest(runlistLanguage);
const NO_OVERRIDE = [];

/** Overrides the language of a cell while its source starts with `%%runlist`. */
function createLanguageOverride(source) {
  const compartment = new Compartment();
  const selectOverride = text => (MAGIC_PATTERN.test(text) ? LANGUAGE_OVERRIDE : NO_OVERRIDE);
  return [
    compartment.of(selectOverride(source)),
    EditorState.transactionExtender.of(transaction => {
      const override = selectOverride(transaction.newDoc.sliceString(0, 200));
      if (override === compartment.get(transaction.startState)) {
        return null;
      }
      return { effects: compartment.reconfigure(override) };
    })
  ];
}

export default {
  id: 'jupyterlab-runlist:plugin',
  description: 'Highlights %%runlist cells and run-list files.',
  autoStart: true,
  requires: [IEditorLanguageRegistry, IEditorExtensionRegistry],
  activate(app, languages, extensions) {
    languages.addLanguage({
      name: 'Run list',
      mime: MIME_TYPE,
      extensions: ['runlist'],
      filename: /^run_list[\w-]*$/,
      support: new LanguageSupport(runlistLanguage)
    });
    app.docRegistry.addFileType({
      name: 'runlist',
      displayName: 'Run list',
      mimeTypes: [MIME_TYPE],
      extensions: ['.runlist'],
      pattern: '^run_list[\\w-]*$'
    });
    extensions.addExtension({
      name: 'jupyterlab-runlist:magic',
      factory: ({ model }) =>
        EditorExtensionRegistry.createImmutableExtension(
          createLanguageOverride(model.sharedModel.getSource())
        )
    });
  }
};
